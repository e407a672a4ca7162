"""Settings under which a hit could be wrong. Each is refused at start-up, by name."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm.platforms import current_platform

from prefixstore.common.errors import UnsupportedError
from prefixstore.common.options import CONNECTOR, ROLE
from prefixstore.compat.engine import DRAFT_METHODS, CacheGroup

SPECULATIVE_METHODS = ("ngram", "ngram_gpu", *DRAFT_METHODS)
# Loaders that read the weights from the files that the fingerprint identifies.
LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt", "mistral"),
    *("bitsandbytes", "gguf", "sharded_state", "runai_streamer", "runai_streamer_sharded"),
)


def check_supported(config: Any) -> None:
    for setting, why in _conflicts(config):
        raise UnsupportedError(
            f"prefixstore cannot run with {setting}: {why}. Change that, or serve without it."
        )


def check_groups(groups: Sequence[CacheGroup]) -> None:
    if not groups:
        raise UnsupportedError("This model keeps no cache, so serve it without prefixstore.")


def check_alignment(config: Any, groups: Sequence[CacheGroup]) -> None:
    """vLLM must pause a prefill at the end of each recurrent block that a hit starts in."""
    cache = config.cache_config
    sizes = {
        group.block_size for group in groups if group.kind == "recurrent" and not group.is_ring
    }
    if cache.enable_prefix_caching and sizes - {cache.block_size}:
        raise UnsupportedError(
            "prefixstore cannot run with a --mamba-block-size that differs from the block size, "
            f"{cache.block_size}. Leave it out, or add --no-enable-prefix-caching."
        )
    fine_grained = cache.enable_prefix_caching and cache.prefix_match_unit not in (None, *sizes)
    if fine_grained and any(group.skips_block_ends for group in groups):
        raise UnsupportedError(
            "prefixstore cannot run with --prefix-match-unit on this model before vLLM 0.35, which "
            "could cache a state under the wrong token after a hit. Leave it out, or upgrade."
        )


def _conflicts(config: Any) -> Iterator[tuple[str, str]]:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    if (device := config.device_config.device_type) not in ("cuda", "cpu"):
        yield f"the device {device}", "it copies states on CUDA and CPU only"
    if parallel.pipeline_parallel_size > 1:
        yield "--pipeline-parallel-size above 1", "every rank must hold the same layers"
    for kind in ("decode", "prefill"):
        if getattr(parallel, f"{kind}_context_parallel_size") > 1:
            yield f"--{kind}-context-parallel-size above 1", "it splits a prefix between ranks"
    if parallel.distributed_executor_backend == "external_launcher":
        yield "--distributed-executor-backend external_launcher", "its schedulers could disagree"
    for flag in ("enable_eplb", "enable_elastic_ep"):
        if getattr(parallel, flag):
            yield "--" + flag.replace("_", "-"), "it moves weights while the engine runs"
    if config.weight_transfer_config is not None:
        yield "--weight-transfer-config", "states would outlive the weights they were made with"
    if (load_format := config.load_config.load_format) not in LOAD_FORMATS:
        yield f"--load-format {load_format}", "the weights cannot be identified"
    if model.use_mla and current_platform.is_cpu():
        yield "MLA on CPU", "vLLM's own answer is wrong there when a prefill resumes"
    if model.attention_chunk_size and not config.scheduler_config.disable_hybrid_kv_cache_manager:
        yield "chunked local attention", "it does not know that cache type"
    if model.is_encoder_decoder:
        yield "cross-attention", "a prefix's state would depend on the encoder's input"
    if getattr(model.hf_text_config, "index_topk", None):
        yield "sparse attention", "no test has run its indexer's cache"
    speculative = config.speculative_config
    if speculative is not None and speculative.method not in SPECULATIVE_METHODS:
        yield (
            f"--speculative-config method {speculative.method}",
            f"the supported methods are {', '.join(SPECULATIVE_METHODS)}",
        )
    aux = getattr(config, "aux_output_config", None)
    if aux.enabled if aux else model.enable_return_routed_experts:
        yield (
            "--aux-output-config or --enable-return-routed-experts",
            "it needs every prompt token computed",
        )
    if cache.use_replayssm or getattr(cache, "use_kda_recoverssm", False):
        yield "--use-replayssm or --use-kda-recoverssm", "they keep state outside the cache's pages"
    causal = getattr(model.hf_text_config, "is_causal", True) is not False
    if model.is_diffusion or config.attention_config.use_non_causal or not causal:
        yield "non-causal attention", "a prefix's state would depend on what follows it"
    transfer = config.kv_transfer_config
    if transfer.kv_connector == CONNECTOR and transfer.kv_role == "kv_consumer":
        yield "kv_role kv_consumer", f"it needs {ROLE}"
