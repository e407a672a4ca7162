"""Reading what matters from vLLM's request objects."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from prefixstore.compat import engine as compat
from prefixstore.compat.config import WHOLE_SEQUENCE_TASKS
from prefixstore.compat.neighbours import is_remote_prefill
from prefixstore.identity import Signature, changed_since, content_digest, signature, weight_files
from prefixstore.runtime.eligibility import Adapter, Request, Traits, Wait


class RequestReader:
    def __init__(self, config: Any, cache: compat.OwnCache) -> None:
        self._cache, self._has_unit = cache, config.cache_config.prefix_match_unit is not None
        self._is_on_cpu = config.device_config.device_type == "cpu"
        self._chunks_media = config.scheduler_config.enable_chunked_prefill
        pooler = config.model_config.pooler_config
        self._pools_last_token = pooler is not None and pooler.seq_pooling_type == "LAST"
        self._started_ns = compat.started_ns(config)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefixstore-adapters")
        self._adapters: dict[str, tuple[list[Path], Signature, Future[str]] | None] = {}
        self._paths: dict[int, str] = {}
        self._reused_ids: set[int] = set()

    def read(
        self, request: Any, local: int, elsewhere: int, identify_adapter: Callable[[str], bool]
    ) -> Request | Wait:
        if isinstance(traits := self._traits(request, identify_adapter), Wait):
            return traits
        name, tokens = request.request_id, request.prompt_token_ids
        reach = partial(self._cache.reach, request) if self._has_unit else None
        length, hashes = request.num_tokens, request.block_hashes
        can_pause = self._can_pause(request)
        return Request(name, tokens, length, traits, local, reach, elsewhere, hashes, can_pause)

    def _can_pause(self, request: Any) -> bool:
        """On CPU, vLLM's engine dies if a request that samples with a seed is cut short. Without
        chunked prefill, it will not schedule part of one that has media."""
        params = request.sampling_params
        if self._is_on_cpu and params and params.seed is not None and params.temperature > 0:
            return False
        return self._chunks_media or not request.mm_features

    @staticmethod
    def is_plain(request: Any) -> bool:
        return request.prompt_embeds is None and not request.mm_features

    def _traits(self, request: Any, identify_adapter: Callable[[str], bool]) -> Traits | Wait:
        traits = Traits(
            salt=request.cache_salt,
            embeddings=request.prompt_embeds is not None or request.prompt_token_ids is None,
            prompt_logprobs=compat.wants_prompt_logprobs(request),
            skips_cache=compat.skips_cache(request),
            is_remote_prefill=is_remote_prefill(request),
        )
        if request.mm_features:
            first = min(request.mm_features, key=lambda each: each.mm_position.offset)
            traits.first_media_token = first.mm_position.offset
            traits.first_media = first.identifier
        if (pooling := request.pooling_params) is not None:
            last_only = self._pools_last_token and pooling.task in WHOLE_SEQUENCE_TASKS
            traits.pools_every_token = not last_only
        if (lora := request.lora_request) is not None:
            # vLLM knows an adapter by its number, and may keep the weights it first had for it.
            if self._paths.setdefault(lora.lora_int_id, lora.lora_path) != lora.lora_path:
                self._reused_ids.add(lora.lora_int_id)
            traits.adapter, traits.adapter_name = Adapter.WITHOUT_STATES, lora.lora_name
            if identify_adapter(request.request_id):
                digest = None if lora.lora_int_id in self._reused_ids else self._digest(lora)
                if digest is not None and not digest.done():
                    return Wait.ADAPTER
                traits.adapter = Adapter.IN_DOUBT
                if digest is not None and digest.exception() is None:
                    traits.adapter = digest.result()
        return traits

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _digest(self, lora: Any) -> Future[str] | None:
        """Files untouched since the engine started are the ones it loaded, whenever it did."""
        path = lora.lora_path
        try:
            if path not in self._adapters:
                folder = Path(path).expanduser().absolute()
                files = weight_files(folder)
                self._adapters[path] = None
                if files and not changed_since(folder, files, self._started_ns):
                    digest = self._thread.submit(content_digest, files)
                    self._adapters[path] = (files, signature(files), digest)
            if (known := self._adapters[path]) is not None and signature(known[0]) == known[1]:
                return known[2]
        except OSError:
            pass
        self._adapters[path] = None
        return None
