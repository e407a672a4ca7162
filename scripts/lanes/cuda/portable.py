"""Official vLLM's CUDA platform, rehearsed on CPU tensors with Triton interpreted.

Import it before vLLM. Triton and PyTorch kernels stand in for all of vLLM's compiled ones.
"""

import itertools
import os
import sys
import types

import torch

ENGINE_ARGS = {
    "attention_backend": "TRITON_ATTN",
    "gdn_prefill_backend": "triton",
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "ir_op_priority": {
        op: ["native"] for op in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")
    },
    "dtype": "float16",
}

os.environ.setdefault("VLLM_KIMI_K3_GEMM_AR", "0")
os.environ.setdefault("VLLM_GDN_DECODE_KERNEL", "triton")
os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
# With no driver, vLLM keeps Triton on only if the list of devices is empty.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def never_called(*args, **kwargs):
    raise NotImplementedError("vLLM called a compiled kernel. Choose a Triton or native path.")


for name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C"):
    sys.modules[f"vllm.{name}"] = types.ModuleType(name)
# A drafter imports the compiler's passes, which look up compiled kernels. Nothing runs them here.
passes = sys.modules["vllm.compilation.passes.pass_manager"] = types.ModuleType("pass_manager")
passes.PostGradPassManager = never_called

ops = torch.ops._C
ops.silu_and_mul = never_called
ops.weak_ref_tensor = lambda tensor: tensor
ops.get_cuda_view_from_cpu_tensor = lambda host: host
for name in ("fp4", "fp8", "block_fp8"):
    setattr(ops, f"cutlass_scaled_mm_supports_{name}", lambda capability: False)
ops.cutlass_group_gemm_supported = lambda capability: False


def store_latents(latent, rotary, cache, slots, *_):
    slots = slots.flatten()
    kept, size = slots >= 0, cache.shape[1]
    rows = torch.cat([latent, rotary], -1)[: len(slots)][kept]
    cache[slots[kept] // size, slots[kept] % size] = rows


def gather_latents(cache, out, tables, ends, _owners, _count, _dtype, _scale, starts=None):
    for row, (begin, end) in enumerate(itertools.pairwise(ends.tolist())):
        at = torch.arange(end - begin, device=cache.device) + (0 if starts is None else starts[row])
        out[begin:end] = cache[tables[row][at // cache.shape[1]].long(), at % cache.shape[1]]


def join_keys(plain, rotary, out):
    out.copy_(torch.cat([plain, rotary[:, None].expand(-1, plain.shape[1], -1)], -1))


def kimi_prefill(query, plain, rotary, latent, out, cache, slots, _size, positions, _angles):
    assert positions is None  # Kimi Linear rotates nothing
    join_keys(plain, rotary, out)
    store_latents(latent, rotary, cache, slots)


def kimi_decode(plain, query_rotary, latent, rotary, out, cache, slots, _size, positions, _angles):
    assert positions is None
    out.copy_(torch.cat([plain, query_rotary], -1))
    store_latents(latent, rotary, cache, slots)


def merge_attention(out, out_lse, first, first_lse, second, second_lse, *rest):
    from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

    merge_attn_states(out, first, first_lse, second, second_lse, out_lse, *rest)


def top_k(logits, lengths, out, _workspace, k, _width):
    out.fill_(-1)
    for row, length in enumerate(lengths.flatten().tolist()[: len(out)]):
        best = logits[row, :length].topk(min(k, length)).indices.sort().values
        out[row, : len(best)] = best


def store_keys_and_values(key, value, keys, values, slots, *_):
    kept, size = slots >= 0, keys.shape[1]
    for rows, cache in ((key, keys), (value, values)):
        cache[slots[kept] // size, slots[kept] % size] = rows[: len(slots)][kept]


ops.persistent_topk = ops.cooperative_topk = top_k
torch.ops._C_cache_ops.reshape_and_cache_flash = store_keys_and_values
ops.merge_attn_states = merge_attention
ops.fused_kimi_k3_mla_kv_concat = join_keys
ops.fused_kimi_k3_mla_key_concat_kv_cache_insert = kimi_prefill
ops.fused_kimi_k3_mla_decode_q_concat_kv_cache_insert = kimi_decode
torch.ops._C_cache_ops.concat_and_cache_mla = store_latents
torch.ops._C_cache_ops.gather_and_maybe_dequant_cache = gather_latents
MLA_ARGS = ENGINE_ARGS | {
    "attention_backend": "TRITON_MLA",
    "attention_config": {"mla_prefill_backend": "CPU"},
    "additional_config": {"kda_prefill_backend": "triton"},
}

import vllm  # noqa: E402

vllm._C_stable_libtorch = sys.modules["vllm._C_stable_libtorch"]
import rehearsal  # noqa: E402, F401
