"""A subclass of the scheduler that vLLM would have used, which lets a prefill pause.

vLLM takes the class by name. Each subclass is an attribute of this module, named after its base.
"""

import functools
import inspect
import pkgutil
from contextlib import suppress
from typing import Any

from prefixstore.compat.neighbours import children
from prefixstore.runtime.prefills import Prefills


def install(vllm_config: Any) -> None:
    """Name our subclass as the engine's scheduler. If the class that it would replace is not what
    we expect, nothing is changed, and the engine later says that it cannot learn."""
    with suppress(AttributeError, ImportError, TypeError, ValueError):
        config = vllm_config.scheduler_config
        if str(config.scheduler_cls).startswith(__name__):
            return
        base = config.get_scheduler_cls()
        name = f"{base.__module__}:{base.__qualname__}".replace(".", "/")
        ours = __getattr__(name)
        if ours.__base__ is base and _parameters(ours) == _parameters(base):
            config.scheduler_cls = f"{__name__}.{name}"


def _parameters(scheduler: Any) -> list[str]:
    return list(inspect.signature(scheduler._mamba_block_aligned_split).parameters)


@functools.cache
def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(name)
    base: Any = pkgutil.resolve_name(name.replace("/", "."))

    class PausingScheduler(base):
        need_mamba_block_aligned_split: bool

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            connectors = (self.connector, *children(self.connector))
            found = (each.prefills for each in connectors if hasattr(each, "prefills"))
            self._prefills: Prefills = next(found, Prefills())
            self._vllm_splits = getattr(self, "need_mamba_block_aligned_split", False)
            with suppress(AttributeError):
                cache = self.cache_config
                self._prefills.switch_on(
                    cache.block_size if self.need_mamba_block_aligned_split else 0,
                    self.hash_block_size if cache.enable_prefix_caching else 0,
                    self.scheduler_config.long_prefill_token_threshold > 0,
                )
                self.need_mamba_block_aligned_split = True  # or the method below is not called

        def _mamba_block_aligned_split(
            self,
            request: Any,
            num_new_tokens: int,
            num_new_local_computed_tokens: int = 0,
            num_external_computed_tokens: int = 0,
        ) -> int:
            local, external = num_new_local_computed_tokens, num_external_computed_tokens
            name, tokens, prefills = request.request_id, num_new_tokens, self._prefills
            start = request.num_computed_tokens + local + external
            runs_on = (
                external and prefills.caching.can_run_on and self._runs_on(request, start, tokens)
            )
            if self._vllm_splits and not runs_on:
                tokens = super()._mamba_block_aligned_split(request, tokens, local, external)
            if start + tokens >= request.num_prompt_tokens and name not in prefills.pauses:
                return tokens
            return int(prefills.cut(name, start, start + tokens, request.block_hashes) - start)

        def _runs_on(self, request: Any, start: int, tokens: int) -> bool:
            """The one case where a chunk is longer than vLLM would make it."""
            return (
                start + tokens == request.num_prompt_tokens == request.num_tokens
                and request.shared_prefix_boundary <= start
                and self._prefills.caching.runs_on(start, start + tokens)
            )

        def add_request(self, request: Any) -> None:
            """With any connector, a refused request is sent here under the id that its client
            chose. That of a running request would stop the engine."""
            if getattr(request, "abort_immediately", False) and request.request_id in self.requests:
                request.request_id += "-refused"
            super().add_request(request)

    return PausingScheduler
