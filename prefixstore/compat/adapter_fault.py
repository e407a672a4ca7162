"""Whether this vLLM applies an adapter to the base model's requests in the same batch.

Its CPU kernels did so before 0.36. The kernel itself is asked, so a patched build is believed.
"""

from typing import Any

import torch


def adapters_leak(vllm_config: Any, device: torch.device) -> bool:
    if vllm_config.lora_config is None or device.type != "cpu":
        return False
    from vllm.lora.ops.torch_ops import bgmv_shrink

    inputs, weights, output = torch.ones(1, 1), torch.ones(1, 1, 1), torch.zeros(1, 1)
    no_adapter = torch.tensor([-1])
    bgmv_shrink(inputs, weights, output, no_adapter)
    return bool(output.any())
