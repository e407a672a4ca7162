"""A program that takes the arguments of `vllm serve`, and prints how that server would cache.

vLLM settles its block size from the model's layers, so they are built, with no weights.
"""

import json
import math
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

from prefixstore.compat.engine import withheld_tokens


def _parsed(words: Sequence[str]) -> Any:
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    given = parser.parse_args(["serve", *words])
    given.model = given.model_tag or given.model
    return AsyncEngineArgs.from_cli_args(given)


def _build_layers(config: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        distributed.initialize_model_parallel()
        try:
            with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
                initialize_model(config)
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def _settled_config(args: Any) -> Any:
    """One process builds every layer. The rule reads each worker's share from the config alone."""
    ranks = args.tensor_parallel_size
    args.tensor_parallel_size = args.pipeline_parallel_size = args.data_parallel_size = 1
    args.distributed_executor_backend = None
    config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    with set_current_vllm_config(config):
        _build_layers(config)
        config.parallel_config.tensor_parallel_size = ranks
        if draft := getattr(config.speculative_config, "draft_parallel_config", None):
            draft.tensor_parallel_size = ranks
        current_platform.update_block_size_for_backend(config)
    return config


def blocks_for(words: Sequence[str]) -> dict[str, Any]:
    """The fields of `Blocks`, in client/suggest."""
    config = _settled_config(_parsed(words))
    cache = config.cache_config
    is_on = bool(cache.enable_prefix_caching)
    size = math.lcm(cache.block_size, (is_on and cache.mamba_block_size) or 1)
    return {
        "size": size,
        "is_caching_on": is_on,
        "unit": cache.prefix_match_unit or 0,
        "withheld": withheld_tokens(config, size),
        "device": current_platform.device_name,
    }


if __name__ == "__main__":
    print(json.dumps(blocks_for(sys.argv[1:])))
