"""Noticing that a running engine's weights were changed. vLLM does not tell connectors."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from prefixstore.compat.reloading import listen_for_reloads
from prefixstore.worker.background import Background

SAMPLE_BYTES = 8
# The thorough sample reads this many places in every matrix, which reaches each expert of a fused
# one. The quick sample reads fewer, in a few matrices.
THOROUGH_PLACES, QUICK_PLACES, QUICK_MATRICES = 1024, 64, 16
# Weights cannot be changed in less time than this.
_CPU_GAP_SECONDS = 0.002
_CUDA_SECONDS = 0.25


class WeightWatch:
    """A call to vLLM's `reload_weights` is heard at once, and so is a parameter's replacement. Code
    that writes into the tensors shows only in their contents, so those are sampled as well."""

    def __init__(self, models: list[torch.nn.Module], device: torch.device, sample: bool) -> None:
        self.changed = False
        self.alarm = Path(tempfile.gettempdir(), f"prefixstore-{secrets.token_hex(16)}")
        modules = {id(module): module for model in models for module in model.modules()}
        self._modules = set(modules)
        for model in models:
            listen_for_reloads(model, self._raise_alarm)
        self._hook = register_module_parameter_registration_hook(self._on_registration)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread: Background[None] = Background("weights", device)
        self._sample_at = 0.0
        matrices = [
            data
            for module in (modules.values() if sample else ())
            for weight in module.parameters(recurse=False)
            for part in _plain_parts(weight.detach())
            if weight.ndim >= 2 and part.device == device and (data := _bytes(part)) is not None
        ]
        everything = [_spread(each, THOROUGH_PLACES) for each in matrices]
        few = matrices[:: max(1, len(matrices) // QUICK_MATRICES)]
        some = [_spread(each, QUICK_PLACES) for each in few]
        self._samples = {
            thorough: (views, _read(views))
            for thorough, views in ((True, everything), (False, some))
            if views
        }

    def check(self, thorough: bool) -> None:
        """On CUDA this waits for its own small copy, on a stream of its own."""
        if samples := self._samples:
            views, original = samples[thorough]
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                now = _read(views)
            if now != original:
                self._raise_alarm()

    def before_step(self, gap: float) -> None:
        """`gap` is the time since the last step, and weights can change only between steps.

        No step waits for a busy device: the sample is then taken on another thread.
        """
        if self._stream is None:
            if gap > _CPU_GAP_SECONDS:
                self.check(thorough=False)
        elif gap > _CUDA_SECONDS and torch.cuda.current_stream(self._stream.device).query():
            self.check(thorough=False)
        elif monotonic() > self._sample_at:
            self._sample_at = monotonic() + _CUDA_SECONDS
            self._thread.finished()
            self._thread.submit(partial(self.check, thorough=False))

    def close(self) -> None:
        self._hook.remove()
        self._thread.close()
        self._samples = {}
        with suppress(OSError):
            self.alarm.unlink()

    def _on_registration(self, module: torch.nn.Module, name: str, parameter: object) -> None:
        if not self.changed and id(module) in self._modules:
            self._raise_alarm()

    def _raise_alarm(self) -> None:
        self.changed = True
        self._samples = {}  # or the old weights could never be freed
        with suppress(OSError):
            self.alarm.touch()


def _read(views: list[torch.Tensor]) -> bytes:
    """As bytes, because torch would start a second thread pool to join or compare them on the host.
    That makes the engine's own pool slower for good."""
    if views[0].is_cpu:
        return bytes(np.concatenate([each.numpy() for each in views]))
    return bytes(torch.cat(views).cpu().numpy())


def _bytes(tensor: torch.Tensor) -> torch.Tensor | None:
    """In the order that they lie in memory, also for a transposed one. None if it has gaps, or if
    vLLM has freed its memory and kept only its shape."""
    if not tensor.untyped_storage().nbytes():
        return None
    ordered = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not ordered.is_contiguous() or ordered.nbytes < SAMPLE_BYTES:
        return None
    return ordered.view(-1).view(torch.uint8)


def _spread(data: torch.Tensor, places: int) -> torch.Tensor:
    """A view of evenly spaced samples. The 0.618 keeps the spacing from being a whole number of
    rows, so that they fall in different columns."""
    return data.unfold(0, SAMPLE_BYTES, max(SAMPLE_BYTES, int(len(data) / (places + 0.618))))


def _plain_parts(weight: torch.Tensor) -> Iterator[torch.Tensor]:
    """A quantised weight may be a wrapper around the tensors that hold its bytes.

    Any other kind that has no bytes of its own is left out of the sample.
    """
    if is_traceable_wrapper_subclass(weight):
        for name in weight.__tensor_flatten__()[0]:
            if isinstance(part := getattr(weight, name), torch.Tensor):
                yield from _plain_parts(part.detach())
    elif weight.layout == torch.strided and not (weight.is_quantized or _is_wrapper(weight)):
        yield weight


def _is_wrapper(weight: torch.Tensor) -> bool:
    return type(weight).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
