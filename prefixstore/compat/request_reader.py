"""Reading what matters from vLLM's request objects."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from prefixstore.common.identity import (
    Signature,
    changed_since,
    content_digest,
    signature,
    weight_files,
)
from prefixstore.compat import engine as compat
from prefixstore.compat.config import WHOLE_SEQUENCE_TASKS
from prefixstore.compat.media_reader import MediaReader
from prefixstore.engine.eligibility import Adapter, Traits
from prefixstore.engine.view import RequestView
from prefixstore.protocol.tickets import is_our_salt
from prefixstore.store.records import TOKEN_BYTES, pack_tokens

# Another engine has computed the prompt, and holds its blocks until they are fetched.
_REMOTE_PREFILL = "do_remote_prefill"


class RequestReader:
    def __init__(
        self, config: Any, cache: compat.OwnCache, clients_need_adapters: Callable[[], bool]
    ) -> None:
        """`clients_need_adapters` says whether it is worth finding the digest of a client's."""
        self._local_hit, self._clients_need_adapters = cache.local_hit, clients_need_adapters
        self._is_on_cpu = config.device_config.device_type == "cpu"
        self._media = MediaReader(config)
        pooler = config.model_config.pooler_config
        self._pools_last_token = pooler is not None and pooler.seq_pooling_type == "LAST"
        self._started_ns = compat.started_ns(config)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefixstore-adapters")
        self._adapters: dict[str, tuple[list[Path], Signature, Future[str]] | None] = {}
        self._paths: dict[int, str] = {}
        self._reused_ids: set[int] = set()

    def view(
        self, source: Any, earlier: RequestView | None, local_tokens: int, others_tokens: int = 0
    ) -> RequestView:
        """`earlier` is the request's last view, if it has one."""
        is_internal = earlier.is_internal if earlier else is_our_salt(source.cache_salt)
        traits = self._traits(source, is_internal)
        if earlier and len(earlier.tokens) == source.num_prompt_tokens * TOKEN_BYTES:
            tokens = earlier.tokens  # a prompt can only grow
        else:
            tokens = b"" if traits.embeddings else pack_tokens(source.prompt_token_ids)
        return RequestView(
            source.request_id,
            tokens,
            source.num_prompt_tokens,
            source.num_tokens,
            traits,
            is_internal,
            self._can_pause(source),
            local_tokens,
            others_tokens,
            source.block_hashes,
            partial(self._local_hit, source),
        )

    def _traits(self, source: Any, is_internal: bool) -> Traits:
        params, transfer = source.sampling_params, source.kv_transfer_params
        traits = Traits(
            salt=source.cache_salt,
            embeddings=source.prompt_embeds is not None or source.prompt_token_ids is None,
            prompt_logprobs=params is not None and _wants_prompt_logprobs(params),
            pools_every_token=params is None and self._pools_every_token(source.pooling_params),
            skips_cache=(params or source.pooling_params).skip_reading_prefix_cache,
            is_remote_prefill=isinstance(transfer, dict) and bool(transfer.get(_REMOTE_PREFILL)),
        )
        if (lora := source.lora_request) is not None:
            adapter = self._adapter(lora, is_internal)
            traits = replace(traits, adapter=adapter, adapter_name=lora.lora_name)
        if source.mm_features:
            traits = replace(traits, media=self._media.read(source))
        return traits

    def _can_pause(self, source: Any) -> bool:
        if source.mm_features and not self._media.can_pause(source):
            return False
        # On CPU, vLLM's engine dies if a request that samples with a seed is cut short.
        params = source.sampling_params
        is_seeded = params is not None and params.seed is not None and params.temperature > 0
        return not (is_seeded and self._is_on_cpu)

    @staticmethod
    def is_plain(request: Any) -> bool:
        return request.prompt_embeds is None and not request.mm_features

    def _pools_every_token(self, pooling: Any) -> bool:
        return not (self._pools_last_token and pooling.task in WHOLE_SEQUENCE_TASKS)

    def _adapter(self, lora: Any, is_internal: bool) -> str | Adapter:
        # vLLM knows an adapter by its number, and may keep the weights it first had for it.
        if self._paths.setdefault(lora.lora_int_id, lora.lora_path) != lora.lora_path:
            self._reused_ids.add(lora.lora_int_id)
        if not (is_internal or self._clients_need_adapters()):
            return Adapter.WITHOUT_STATES
        if lora.lora_int_id in self._reused_ids or (digest := self._digest(lora)) is None:
            return Adapter.IN_DOUBT
        if not digest.done():
            return Adapter.BEING_READ
        return Adapter.IN_DOUBT if digest.exception() else digest.result()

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


def _wants_prompt_logprobs(params: Any) -> bool:
    token_ids = getattr(params, "prompt_logprob_token_ids", None)
    return params.prompt_logprobs is not None or token_ids is not None
