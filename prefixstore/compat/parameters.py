"""How many weights one prompt token meets in a worker, which tells what a token costs.

Layers are counted by their dimensions and not by their tensors, which quantisation packs, pads and
transposes in a different way for each format.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from prefixstore.compat.reloading import holds_cache_layer


def active_parameters(vllm_config: Any, model: torch.nn.Module) -> float:
    """Those of the stack of layers. A prompt's token meets no output layer or vision tower."""
    stacks = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    stack = next((each for each in stacks if holds_cache_layer(vllm_config, each)), model)
    text = vllm_config.model_config.hf_text_config
    return max(sum(_own_parameters(each, text) for each in stack.modules()), 1.0)


def _own_parameters(module: Any, text_config: Any) -> float:
    if isinstance(module, LinearBase):
        inputs = getattr(module, "input_size_per_partition", module.input_size)
        outputs = getattr(module, "output_partition_sizes", [module.output_size])
        return float(inputs * sum(outputs))
    if isinstance(module, RoutedExperts):
        return _routed_parameters(module.moe_config)
    if isinstance(module, torch.nn.Linear):  # as in a model that runs on Transformers' own code
        return float(module.in_features * module.out_features)
    # Some models have expert layers of their own, where a weight with three axes holds all experts.
    chosen = getattr(text_config, "num_experts_per_tok", None) or 1
    stacked = (each for each in module.parameters(recurse=False) if each.ndim == 3)
    return float(sum(each.numel() * chosen / len(each) for each in stacked))


def _routed_parameters(experts: Any) -> float:
    """Under expert parallelism a worker holds only some of the experts that a token goes to."""
    matrices = 3 if experts.is_act_and_mul else 2
    one_expert = matrices * experts.hidden_dim * experts.intermediate_size_per_partition
    chosen_here = experts.experts_per_token * experts.num_local_experts / experts.num_experts
    return float(one_expert * chosen_here)
