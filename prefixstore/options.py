"""The connector's options, and the `--kv-transfer-config` value that carries them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from prefixstore.display import parse_size
from prefixstore.errors import UsageError

STORE_VARIABLE = "PREFIXSTORE_STORE"
ADMIN_VARIABLE = "PREFIXSTORE_ADMIN_KEY"
CONNECTOR = "PrefixStoreConnector"
# vLLM asks a connector for hits in any role. For the two that load, it also lets clients send what
# only a prefill node should, so ours is kv_producer.
ROLE = "kv_producer"
LOADING_ROLES = ("kv_consumer", "kv_both")
LOAD_TIMEOUT = 2.0
FOLLOW_INTERVAL = 10.0
_EXTRA = "kv_connector_extra_config"


def store_path(given: str | os.PathLike[str] | None = None) -> Path:
    data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    chosen = given or os.environ.get(STORE_VARIABLE) or Path(data_home, "prefixstore")
    return Path(chosen).expanduser().absolute()


@dataclass(frozen=True)
class ConnectorOptions:
    store: Path
    device_budget: int | None = None
    host_budget: int | None = None
    load_timeout: float = LOAD_TIMEOUT
    follow: str = ""
    follow_interval: float = FOLLOW_INTERVAL
    learn: bool = False
    learn_budget: int | None = None
    untested_vllm: str = "prove"

    @property
    def fills_itself(self) -> bool:
        """Whether an engine has any use for an empty store."""
        return bool(self.follow or self.learn or os.environ.get(ADMIN_VARIABLE))

    @classmethod
    def parse(cls, extra: Mapping[str, Any]) -> "ConnectorOptions":
        known = [field.name for field in fields(cls)]
        if unknown := sorted(set(extra) - set(known)):
            raise UsageError(
                f"kv_connector_extra_config has the unknown key {unknown[0]!r}. "
                f"The keys are {', '.join(known)}."
            )
        store, timeout = extra.get("store"), extra.get("load_timeout", LOAD_TIMEOUT)
        if not isinstance(store, str | None):
            raise UsageError(f"store is {store!r}. Give the store's folder as a string.")
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise UsageError(f"load_timeout is {timeout!r}. Give a number of seconds.")
        device, host, learned = (
            None if extra.get(key) is None else parse_size(extra[key], key)
            for key in ("device_budget", "host_budget", "learn_budget")
        )
        follow, interval = extra.get("follow", ""), extra.get("follow_interval", FOLLOW_INTERVAL)
        if not isinstance(follow, str):
            raise UsageError(f"follow is {follow!r}. Give a bundle's URL or a manifest's path.")
        if not isinstance(interval, int | float) or not 0.1 <= interval <= 86_400:
            raise UsageError(f"The follow interval is {interval!r}. Give 0.1 to 86,400 seconds.")
        if not isinstance(learn := extra.get("learn", False), bool):
            raise UsageError(f"learn is {learn!r}. Give true or false.")
        if (untested := extra.get("untested_vllm", "prove")) not in ("prove", "allow", "fatal"):
            raise UsageError(f"untested_vllm is {untested!r}. Give prove, allow or fatal.")
        return cls(
            store_path(store), device, host, timeout, follow, interval, learn, learned, untested
        )

    def changed(self, more: Mapping[str, Any]) -> "ConnectorOptions":
        """With these keys, checked."""
        return self.parse({**self.kv_transfer_config()[_EXTRA], **more})

    def kv_transfer_config(self) -> dict[str, Any]:
        extra: dict[str, Any] = {"store": str(self.store)}
        for field in fields(self)[1:]:
            if (value := getattr(self, field.name)) != field.default:
                extra[field.name] = value
        return {
            "kv_connector": CONNECTOR,
            "kv_connector_module_path": "prefixstore.connector",
            "kv_role": ROLE,
            _EXTRA: extra,
        }
