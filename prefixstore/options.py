"""The connector's options, and the `--kv-transfer-config` value that carries them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from prefixstore.display import parse_size
from prefixstore.errors import UsageError

STORE_VARIABLE = "PREFIXSTORE_STORE"
LOAD_TIMEOUT = 2.0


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
        device, host = (
            None if extra.get(key) is None else parse_size(extra[key], key)
            for key in ("device_budget", "host_budget")
        )
        return cls(store_path(store), device, host, timeout)

    def kv_transfer_config(self) -> dict[str, Any]:
        extra: dict[str, Any] = {"store": str(self.store)}
        for field in fields(self)[1:]:
            if (value := getattr(self, field.name)) != field.default:
                extra[field.name] = value
        return {
            "kv_connector": "PrefixStoreConnector",
            "kv_connector_module_path": "prefixstore.connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": extra,
        }
