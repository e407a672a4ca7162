"""Stand-ins for the CUDA driver, and mends for Triton's interpreter. The order matters."""

import contextlib
import sys

import numpy as np
import quick_interpreter  # noqa: F401
import torch
import triton.language as tl
import vllm.platforms
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


class Rehearsal(NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(8, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "none")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 16 * 2**30)
    get_current_memory_usage = classmethod(lambda cls, device=None: 0)
    device_count = classmethod(lambda cls: 1)
    num_compute_units = classmethod(lambda cls, device_id=0: 4)
    current_device = classmethod(lambda cls: torch.device("cpu"))
    is_integrated_gpu = classmethod(lambda cls, device_id=0: False)
    is_pin_memory_available = classmethod(lambda cls: False)
    is_arch_support_pdl = classmethod(lambda cls: False)

    @classmethod
    def check_and_update_config(cls, config):
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        super().check_and_update_config(config)


vllm.platforms._current_platform = Rehearsal()
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.cuda.get_device_capability = lambda *_: (8, 0)
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: -1
torch.accelerator.device_index = lambda index: contextlib.nullcontext()
# vLLM's kernels assert that a tensor is on CUDA or XPU.
torch.Tensor.is_xpu = property(lambda self: "/vllm/" in sys._getframe(1).f_code.co_filename)
torch.Tensor.is_cuda = property(lambda self: "/qwen4_exp/" in sys._getframe(1).f_code.co_filename)

import vllm.v1.worker.cpu.shm  # noqa: E402, I001  vLLM's own stand-ins for streams and events
import vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn  # noqa: E402
import vllm.models.kimi_k3.nvidia.ops.third_party.kda  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402

init_workspace_manager(torch.device("cpu"))  # the CUDA worker does this, the CPU worker does not

Autotuner.prune_configs = lambda self, kwargs: self.configs[:1]
Autotuner._bench = lambda self, *args, **kwargs: [0.0, 0.0, 0.0]
Autotuner.check_disk_cache = lambda self, key, configs, bench: bench() and False

# vLLM's grid functions write into their argument, which the interpreter then runs the kernel with.
init = interpreter.GridExecutor.__init__
interpreter.GridExecutor.__init__ = lambda self, fn, names, grid, *rest: init(
    self, fn, names, (lambda meta: grid(dict(meta))) if callable(grid) else grid, *rest
)
patch_tensor = interpreter._patch_lang_tensor


def patch_tensor_and_index(tensor, scope):
    """Triton 3.6 turns a one-element array into an int in a way that NumPy 2.5 refuses."""
    patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


interpreter._patch_lang_tensor = patch_tensor_and_index


class Index(int):
    """Compiled, a loop variable is a tensor."""

    def to(self, dtype):
        return int(self)


for name, module in list(sys.modules.items()):
    if "flash_linear_attention" in name or "third_party.kda" in name:
        module.range = lambda *bounds: map(Index, range(*bounds))
        for alias in ("exp", "exp2", "log", "log2"):  # the interpreter swaps these at each launch
            if vars(module).get(alias) is getattr(tl, alias):
                setattr(module, alias, lambda x, alias=alias: getattr(tl, alias)(x))


def widened(handle):
    """The interpreter keeps bfloat16 as 16-bit integers, and would compute with those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    data = (np.asarray(handle.data).astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(data, tl.float32)


def narrowed(handle):
    values = torch.from_numpy(np.array(handle.data, dtype=np.float32)).bfloat16()
    return interpreter.TensorHandle(values.view(torch.uint16).numpy(), tl.bfloat16)


Builder = interpreter.InterpreterBuilder
binary_op, create_dot, cast = Builder.binary_op, Builder.create_dot, Builder.cast_impl


def binary_op_in_float32(self, left, right, op):
    result = binary_op(self, widened(left), widened(right), op)
    if result.data.dtype == bool:  # which it would go on to treat as the operands' type
        return interpreter.TensorHandle(result.data, tl.int1)
    return narrowed(result) if left.dtype.scalar == tl.bfloat16 else result


def cast_through_float32(self, source, kind):
    if kind.scalar == tl.bfloat16:
        return narrowed(widened(source))
    return cast(self, widened(source), kind)


Builder.binary_op, Builder.cast_impl = binary_op_in_float32, cast_through_float32
Builder.create_dot = lambda self, a, b, *rest: create_dot(self, widened(a), widened(b), *rest)
Builder.get_bf16 = lambda self, value: narrowed(self.get_fp32(value))

convert_argument = interpreter._implicit_cvt
interpreter._implicit_cvt = lambda value: (  # by itself it takes a bool for a 32-bit integer
    tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int1), tl.int1)
    if isinstance(value, bool)
    else convert_argument(value)
)
