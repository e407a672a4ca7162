"""Why an engine has no device tier. Its start-up line and `status` both say so."""

from enum import StrEnum


class NoDeviceTier(StrEnum):
    CPU = "cpu"
    ZERO_BUDGET = "zero_budget"
    NO_WORKER_CLASS = "no_worker_class"
    FIXED_CACHE_SIZE = "fixed_cache_size"
    UNTESTED_VLLM = "untested_vllm"
    MAX_MODEL_LEN = "max_model_len"
    MAX_NUM_SEQS = "max_num_seqs"
    SMALL_CACHE = "small_cache"
    FAILED = "failed"


EXPLANATIONS = {
    NoDeviceTier.CPU: "a CPU server needs none",
    NoDeviceTier.ZERO_BUDGET: "its budget is 0",
    NoDeviceTier.NO_WORKER_CLASS: "vLLM was started without prefixstore's --worker-cls. Use "
    "`prefixstore serve`, or all that `prefixstore config --args` prints",
    NoDeviceTier.FIXED_CACHE_SIZE: "vLLM's cache was given a fixed size. Set --device-budget, and "
    "leave that much of the GPU free",
    NoDeviceTier.UNTESTED_VLLM: "none is reserved on an untested vLLM",
    NoDeviceTier.MAX_MODEL_LEN: "vLLM needs its whole cache for one request of the greatest "
    "length. Give a lower --max-model-len",
    NoDeviceTier.MAX_NUM_SEQS: "vLLM needs its whole cache to have a block for each sequence. "
    "Give a lower --max-num-seqs",
    NoDeviceTier.SMALL_CACHE: "a tenth of vLLM's cache would not hold one state. Set "
    "--device-budget to take more",
    NoDeviceTier.FAILED: "it could not be sized or allocated. The server's log says why",
}
