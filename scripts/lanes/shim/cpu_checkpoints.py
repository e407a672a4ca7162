"""vLLM 0.36's DeltaNet call for CPUs, on the cpu lane's older kernel.

The newer kernel can also save a state from the middle of a prefill. Here that state comes from a
second run, over the tokens before it.
"""

import torch


def chunk_gated_delta_rule_cpu(
    query,
    key,
    value,
    g,
    beta,
    initial_state,
    output_final_state,
    cu_seqlens,
    head_first,
    use_qk_l2norm_in_kernel,
    initial_state_indices,
    eps=1e-5,
    checkpoint_offsets=None,
    checkpoint_slots=None,
):
    def run(tokens, bounds, slots):
        inputs = (each[:, tokens].contiguous() for each in (query, key, value, g, beta))
        options = (head_first, use_qk_l2norm_in_kernel, slots, eps)
        return torch.ops._C.chunk_gated_delta_rule_cpu(
            *inputs, initial_state, output_final_state, bounds, *options
        )

    offsets = [] if checkpoint_offsets is None else checkpoint_offsets.tolist()
    for row, offset in enumerate(offsets):
        if offset:
            slot, start = int(checkpoint_slots[row]), int(cu_seqlens[row])
            initial_state[slot] = initial_state[initial_state_indices[row]]
            bounds = cu_seqlens.new_tensor([0, offset])
            run(slice(start, start + offset), bounds, initial_state_indices.new_tensor([slot]))
    return run(slice(None), cu_seqlens, initial_state_indices)
