"""The connector's options, and the `--kv-transfer-config` value that carries them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from prefixstore.common.display import parse_size
from prefixstore.common.errors import UsageError

STORE_VARIABLE = "PREFIXSTORE_STORE"
ADMIN_VARIABLE = "PREFIXSTORE_ADMIN_KEY"
CONNECTOR = "PrefixStoreConnector"
# vLLM asks a connector for hits in any role. For the two that load, it also lets clients send what
# only a prefill node should, so ours is kv_producer.
ROLE = "kv_producer"
LOADING_ROLES = ("kv_consumer", "kv_both")
LOAD_TIMEOUT = 2.0
FOLLOW_INTERVAL = 10.0
_BUDGETS = ("device_budget", "host_budget", "learn_budget")
_EXTRA = "kv_connector_extra_config"


def store_path(given: str | os.PathLike[str] | None = None) -> Path:
    data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    chosen = given or os.environ.get(STORE_VARIABLE) or Path(data_home, "prefixstore")
    return Path(chosen).expanduser().absolute()


class ConnectorOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    store: Path
    device_budget: int | None = None
    host_budget: int | None = None
    load_timeout: Annotated[float, msgspec.Meta(ge=0)] = LOAD_TIMEOUT
    follow: str = ""
    follow_interval: Annotated[float, msgspec.Meta(ge=0.1, le=86_400)] = FOLLOW_INTERVAL
    learn: bool = False
    learn_budget: int | None = None
    untested_vllm: Literal["prove", "allow", "fatal"] = "prove"

    @property
    def fills_itself(self) -> bool:
        """Whether an engine has any use for an empty store."""
        return bool(self.follow or self.learn or os.environ.get(ADMIN_VARIABLE))

    @classmethod
    def parse(cls, extra: Mapping[str, Any]) -> "ConnectorOptions":
        if not isinstance(extra.get("store"), str | None):
            raise UsageError(f"store is {extra['store']!r}. Give the store's folder as a string.")
        budgets = (key for key in _BUDGETS if extra.get(key) is not None)
        given = {"store": "", **extra} | {key: parse_size(extra[key], key) for key in budgets}
        try:
            return msgspec.convert(given, cls, dec_hook=lambda _, folder: store_path(folder))
        except msgspec.ValidationError as error:
            raise UsageError(
                f"An option is wrong: {error}. The keys are {', '.join(cls.__struct_fields__)}. "
                "untested_vllm is prove, allow or fatal. follow_interval is 0.1 to 86,400 seconds."
            ) from None

    def changed(self, more: Mapping[str, Any]) -> "ConnectorOptions":
        """With these keys, checked."""
        return self.parse({**self.kv_transfer_config()[_EXTRA], **more})

    def kv_transfer_config(self) -> dict[str, Any]:
        return {
            "kv_connector": CONNECTOR,
            "kv_connector_module_path": "prefixstore.connector",
            "kv_role": ROLE,
            _EXTRA: msgspec.to_builtins(self, enc_hook=str),
        }
