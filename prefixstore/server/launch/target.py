"""Choosing the engine for a command: a running server, or one started for the occasion."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from prefixstore.client.building.service import EngineSource, OnRunningEngine
from prefixstore.client.diagnose.proof import prove_if_needed
from prefixstore.client.frontends.client import Client, connect
from prefixstore.client.frontends.live_engine import LiveEngine, NotReachedError, find_engine
from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.common.options import ADMIN_VARIABLE, ConnectorOptions
from prefixstore.common.progress import Progress
from prefixstore.common.versions import installed_vllm
from prefixstore.protocol import presence
from prefixstore.protocol.channel import sockets_on
from prefixstore.server.admin.admin_client import Admin
from prefixstore.server.launch import other_connectors
from prefixstore.server.launch.commandline import expanded, model_in
from prefixstore.server.launch.guardians import private_folder
from prefixstore.server.launch.models import inputs_digest, require_model
from prefixstore.server.launch.process import private_server, uses_rust
from prefixstore.server.launch.vllm_flags import RENDER_ROUTE, rust_setting, transfer_config
from prefixstore.store.folder import Folder
from prefixstore.store.records import Settings
from prefixstore.store.store import Store


@dataclass(frozen=True)
class Target:
    """What the user said about the engine."""

    url: str | None = None
    api_key: str | None = None
    model: str | None = None
    vllm_args: Sequence[str] | None = None
    own_engine: bool = False

    def check(self) -> None:
        if self.url and (self.model or self.vllm_args or self.own_engine):
            raise UsageError(
                "--url uses the server's own model and arguments. Leave out --model, --own-engine "
                "and anything after `--`."
            )

    def settings(self, remembered: Settings) -> Settings:
        """Remembered arguments belong to the remembered model, and new ones replace them."""
        self.check()
        given = self.model or model_in(self.vllm_args or ())
        model = arguments.located(given, Path.cwd()) if given else remembered.model
        if self.vllm_args is not None:
            vllm_args = arguments.anchored(self.vllm_args, Path.cwd())
        else:
            vllm_args = remembered.vllm_args if model == remembered.model else ()
        return replace(remembered, model=model, vllm_args=vllm_args)


def connector_arguments(options: ConnectorOptions, vllm_args: Sequence[str]) -> list[str]:
    """Any other connector that `vllm_args` ask for runs beside ours."""
    vllm_args = expanded(vllm_args)
    config = json.dumps(transfer_config(options, other_connectors.other_connectors(vllm_args)))
    kept = arguments.without(vllm_args, *other_connectors.FLAGS)
    return [*kept, "--kv-transfer-config", config, "--enable-prompt-tokens-details"]


def _server_at(store: Store, url: str) -> presence.Server:
    known = (each for each in presence.servers(store.folder) if each.is_at(url))
    return replace(next(known, presence.Server()), url=url)


def client_for(store: Store, url: str, api_key: str | None) -> Client:
    """With the certificate and the key file of the store's server at that URL, if there is one."""
    server = _server_at(store, url)
    if server.config and not api_key:
        with suppress(PrefixStoreError):  # the server will ask for the key
            api_key = arguments.value(expanded(["--config", server.config]), "--api-key")
    readable = os.access(server.certificate, os.R_OK)
    certificate = server.certificate if readable else ""
    return connect(url, api_key, store.folder, certificate, store.progress)


def admin_for(store: Store, target: Target, needs_store: bool = True) -> Admin | None:
    """The admin routes at the target's URL, or None if the command is to use the store here.

    If it `needs_store`, that is only when the server is seen to run on this store.
    """
    if not target.url:
        return None
    is_here = False
    with suppress(PrefixStoreError):
        is_here = store.folder.exists()
    is_known = any(server.is_at(target.url) for server in presence.servers(store.folder))
    if is_known and store.folder.writable():
        return None
    key = os.environ.get(ADMIN_VARIABLE, "").strip()
    admin = Admin(target.url, key) if key else None
    if admin and (not is_here or admin.is_offered()):
        return admin
    if not is_here:
        raise PrefixStoreError(
            f"There is no store at {store.path}. Give the server's own with --store, or its admin "
            f"key in {ADMIN_VARIABLE}."
        )
    if is_known or not needs_store:
        return None
    client = client_for(store, target.url, target.api_key)
    try:
        find_engine(store.folder, client)
    except NotReachedError:
        if admin is None:
            raise
        return admin  # whose first call says how to give the server admin routes
    except PrefixStoreError as error:
        raise PrefixStoreError(
            f"{error} For another store's server, set {ADMIN_VARIABLE}."
        ) from None
    return None


def is_in_use(store: Store) -> bool:
    """Whether a server is running on the store, or starting."""
    return bool(sockets_on(store.folder) or presence.servers(store.folder))


def running_server(store: Store, target: Target, same_engine: bool) -> Client | None:
    """The server to use. A second copy of the model could run the first out of memory, so one is
    loaded beside a running server only when asked."""
    if not target.url and (target.own_engine or not is_in_use(store)):
        return None
    server = server_to_ask(store, Target(target.url))
    if server is not None and (target.url or same_engine):
        return client_for(store, server.url, target.api_key)
    raise PrefixStoreError(
        "A server is running on this store, and loading the model again could run it out of "
        f"memory. Use it with --url {server.url if server else 'URL'}, or load a second copy "
        "with --own-engine."
    )


def server_to_ask(store: Store, target: Target) -> presence.Server | None:
    """The one at the target's URL, or else the store's own, unless another model was named."""
    if target.url:
        return _server_at(store, target.url)
    servers = [each for each in presence.servers(store.folder) if each.url]
    model = target.model and arguments.located(target.model, Path.cwd())
    servers = [each for each in servers if not model or model == each.model]
    if not servers:
        return None
    first = max(servers, key=lambda each: bool(each.model))
    if not all(each.is_at(first.url) or each.is_replica_of(first) for each in servers):
        raise UsageError(f"Several servers run on this store. Name one, as with --url {first.url}.")
    return first


@contextmanager
def own_server(
    settings: Settings, options: ConnectorOptions, progress: Progress
) -> Iterator[LiveEngine[Client]]:
    installed_vllm()
    require_model(settings.model, settings.vllm_args)
    vllm_args = connector_arguments(options, settings.vllm_args)
    progress.note(f"Loading {settings.model} in vLLM.")
    rust, folder = uses_rust(settings.model, vllm_args), Folder(options.store)
    words = vllm_args if rust else [*vllm_args, *RENDER_ROUTE]
    with private_server(["serve"], settings.model, words, rust, folder) as client:
        engine = find_engine(folder, client)
        prove_if_needed(engine)
        yield engine


def engine_source(
    store: Store, wanted: Settings, target: Target, progress: Progress
) -> EngineSource:
    kept, remembered = wanted.without_secrets(), store.settings().without_secrets()
    known = [(each.model, each.vllm_args) for each in presence.servers(store.folder)]
    known.append((remembered.model, remembered.vllm_args))
    is_same = (kept.model, kept.vllm_args) in known or not remembered.model
    server = running_server(store, target, is_same)
    if server is None:
        return _Temporary(wanted, installed_vllm(), progress)
    return OnRunningEngine(find_engine(store.folder, server))


@dataclass(frozen=True)
class _Temporary:
    settings: Settings
    vllm_version: str
    progress: Progress

    def inputs(self) -> str:
        front_end = {"off": "", "on": " rust", "auto": " auto"}[rust_setting()]
        return inputs_digest(self.settings.without_secrets(), self.vllm_version + front_end)

    @contextmanager
    def connect(self) -> Iterator[LiveEngine[Client]]:
        """The engine runs on a scratch store, so the real one is untouched until a commit."""
        with private_folder() as path:
            (scratch := Folder(path / "store")).create()
            options = ConnectorOptions(scratch.path, host_budget=0)  # it serves nothing
            # Another connector would only take ports and memory.
            alone = arguments.without(expanded(self.settings.vllm_args), *other_connectors.FLAGS)
            settings = replace(self.settings, vllm_args=tuple(alone))
            with own_server(settings, options, self.progress) as engine:
                yield engine


@contextmanager
def renderer(
    store: Store, target: Target, settings: Settings, progress: Progress
) -> Iterator[Client]:
    """The server to ask, or else vLLM's tokenizer and chat rendering, with no weights loaded."""
    if (server := server_to_ask(store, target)) is not None:
        yield client_for(store, server.url, target.api_key)
        return
    installed_vllm()
    require_model(settings.model, settings.vllm_args)
    progress.note(f"Loading the tokenizer and chat template of {settings.model}.")
    kept = arguments.without(expanded(settings.vllm_args), *other_connectors.FLAGS)
    with private_server(["launch", "render"], settings.model, [*kept, *RENDER_ROUTE]) as client:
        yield client
