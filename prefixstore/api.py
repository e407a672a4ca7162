"""The Python API, for programs that use vLLM's offline `LLM` class."""

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from prefixstore.client.building import manifests, service
from prefixstore.client.building.from_learned import FromLearned, Kept
from prefixstore.client.building.in_memory import build_shared
from prefixstore.client.diagnose import trend
from prefixstore.client.diagnose.explain import Explanation, explain
from prefixstore.client.diagnose.figures import ask_engines
from prefixstore.client.diagnose.proof import prove_if_needed
from prefixstore.client.diagnose.savings import Savings
from prefixstore.client.frontends.frontend import Frontend
from prefixstore.client.frontends.live_engine import LiveEngine, NotReachedError
from prefixstore.client.learned_prefixes import LearnedInfo, list_learned
from prefixstore.common import arguments
from prefixstore.common.errors import UsageError
from prefixstore.common.options import LOAD_TIMEOUT, ConnectorOptions, store_path
from prefixstore.common.progress import Progress
from prefixstore.compat.config import connector_options, server_id
from prefixstore.prompts.files import Selection, read_all
from prefixstore.prompts.manifest import MANIFEST_NAME, read_manifest
from prefixstore.prompts.prompt import make_prompt
from prefixstore.prompts.requests import read_request
from prefixstore.protocol.channel import engines_on
from prefixstore.store.folder import Folder
from prefixstore.store.store import Store
from prefixstore.store.summary import PromptInfo, Registered, summarise, with_doubts

__all__ = [
    "Explanation",
    "Kept",
    "LearnedInfo",
    "PrefixStore",
    "PromptInfo",
    "Registered",
    "Savings",
]

PathLike = str | os.PathLike[str]


class PrefixStore:
    """A store, created if need be. Every method raises `PrefixStoreError` on bad input.

    `path` defaults to `PREFIXSTORE_STORE`, and then to `~/.local/share/prefixstore`.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self._store = Store(store_path(path), _Warnings())
        self._store.folder.create()

    def config(
        self,
        *,
        device_budget: int | str | None = None,
        host_budget: int | str | None = None,
        load_timeout: float = LOAD_TIMEOUT,
        learn: bool = False,
        learn_budget: int | str | None = None,
    ) -> dict[str, Any]:
        """The value for `LLM(kv_transfer_config=...)`. Budgets default to the remembered ones."""
        if learn_budget is not None and not learn:
            raise UsageError("learn_budget is for learning, which is off. Add learn=True.")
        settings = self._store.settings()
        if learn and learn_budget is None and isinstance(settings.learn_budget, int):
            learn_budget = settings.learn_budget
        extra = {
            "store": str(self._store.path),
            "device_budget": settings.device_budget if device_budget is None else device_budget,
            "host_budget": settings.host_budget if host_budget is None else host_budget,
            "load_timeout": load_timeout,
            "learn": learn,
            "learn_budget": learn_budget,
        }
        return ConnectorOptions.parse(extra).kv_transfer_config()

    def register(
        self,
        llm: Any,
        source: PathLike | dict[str, Any],
        *,
        name: str | None = None,
        raw: bool = False,
        pin: bool = False,
        common: bool = False,
        lora_request: Any = None,
        force: bool = False,
    ) -> Sequence[Registered]:
        """Register a file, a folder or a request body, on an `LLM` made with `config()`."""
        loras = [] if lora_request is None else [lora_request]
        flags = {"pin": pin, "common": common, "adapter": loras[0].lora_name if loras else ""}
        doubts: dict[str, str] = {}
        if not isinstance(source, dict):
            prompts, doubts = read_all(
                [Selection([os.fspath(source)], name, raw, flags)], pipes=True
            )
        elif name is None:
            raise UsageError("A prompt given as a request body needs a name. Pass name=.")
        else:
            prompts = [make_prompt(name, source, "The request body", **flags)]
        settings = service.prepare(self._store, prompts)
        engine = self._running(llm, loras)
        return with_doubts(service.register(self._store, prompts, settings, engine, force), doubts)

    def apply(
        self,
        llm: Any,
        manifest: PathLike = MANIFEST_NAME,
        *,
        prune: bool = False,
        lora_requests: Sequence[Any] = (),
    ) -> Sequence[Registered]:
        """Make the store match a manifest. States are built for `llm`, whatever model it names."""
        wanted = read_manifest(os.fspath(manifest))
        engine = self._running(llm, lora_requests)
        done = manifests.apply(self._store, wanted.prompts, lambda _: engine, wanted, prune=prune)
        return with_doubts(done.prompts, wanted.doubts)

    def explain(self, llm: Any, request: dict[str, Any]) -> Explanation:
        """What a request body of any route would hit, or why it would miss."""
        adapters = dict.fromkeys(arguments.adapters(self._store.settings().vllm_args), "")
        frontend = _frontend(llm, ())
        _engine(self._store.folder, llm, frontend)  # on an untested vLLM, this proves its hits
        return explain(self._store, frontend, request, "The request", adapters)

    def prepare(
        self, llm: Any, requests: Iterable[Any], *, lora_request: Any = None
    ) -> Sequence[int]:
        """Build the prefixes that a batch shares, in memory, and return their lengths.

        A request is a text, a list of messages, or a request body. The next call replaces them.
        """
        if isinstance(requests, str | dict):
            raise UsageError("prepare takes a batch. Pass a list of requests.")
        loras = [] if lora_request is None else [lora_request]
        options = connector_options(_config_of(llm))
        engine = options and _engine(Folder(options.store), llm, _frontend(llm, loras))
        if not engine:
            raise UsageError("That LLM lacks the connector. Pass it kv_transfer_config=config().")
        bodies = (
            read_request({"prompt": each} if isinstance(each, str) else each, f"Request {number}")
            for number, each in enumerate(requests, 1)
        )
        return build_shared(engine, bodies, loras[0].lora_name if loras else "", _Warnings())

    def status(self, llm: Any, *, minutes: int = 0) -> Savings:
        """What `llm` has saved, since it started or in its last `minutes`."""
        engines = [self._running(llm, ()).engine.address]
        return trend.status(partial(ask_engines, engines), minutes)

    def learned(self, llm: Any) -> Sequence[LearnedInfo]:
        """The prefixes that `llm` has learned. Those that have saved most come first."""
        engine = self._learning(llm, ()).engine
        return list_learned([engine.address], engine.frontend.decode)

    def keep(
        self,
        llm: Any,
        *ids: str,
        name: str | None = None,
        common: bool = False,
        lora_requests: Sequence[Any] = (),
    ) -> Sequence[Kept]:
        """Store these learned prefixes with their states. With no ids, it does as `keep --all`."""
        builder = self._learning(llm, lora_requests)
        engine = builder.engine
        learned = FromLearned(self._store, [engine.address], name, common, _Warnings(), builder)
        return learned.these(ids) if ids else learned.before_users(engine.frontend)

    def prompts(self) -> Sequence[PromptInfo]:
        return summarise(self._store)

    def remove(self, *names: str) -> None:
        self._store.remove(names)

    def _running(self, llm: Any, lora_requests: Sequence[Any]) -> service.OnRunningEngine:
        if (engine := _engine(self._store.folder, llm, _frontend(llm, lora_requests))) is None:
            raise NotReachedError(self._store.folder)
        return service.OnRunningEngine(engine)

    def _learning(self, llm: Any, lora_requests: Sequence[Any]) -> service.OnRunningEngine:
        running = self._running(llm, lora_requests)
        options = connector_options(_config_of(llm))
        if not (options and options.learn):
            raise UsageError("That LLM does not learn. Make it with config(learn=True).")
        return running


class _Warnings(Progress):
    def note(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


def _config_of(llm: Any) -> Any:
    if not hasattr(llm, "llm_engine"):
        raise UsageError(
            f"This takes vLLM's `LLM` object, and not one of type {type(llm).__name__}. For "
            "another kind of engine, run `prefixstore register` with the same model and arguments "
            "before it starts, or make it with config(learn=True)."
        )
    return llm.llm_engine.vllm_config


def _frontend(llm: Any, lora_requests: Sequence[Any]) -> Frontend:
    from prefixstore.client.frontends.offline import OfflineFrontend

    return OfflineFrontend(llm, lora_requests)


def _engine(folder: Folder, llm: Any, frontend: Frontend) -> LiveEngine[Frontend] | None:
    """The `LLM`'s, with its hits proved, if it runs on this store."""
    server = server_id(_config_of(llm))
    for address, identity in engines_on(folder).items():
        if identity.server == server:
            engine = LiveEngine(folder, address, identity, frontend)
            prove_if_needed(engine)
            return engine
    return None
