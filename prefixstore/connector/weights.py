"""Noticing that a running engine's weights were changed. vLLM does not tell connectors."""

import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

SAMPLE_BYTES = 64
QUICK_SAMPLES = 16


class WeightWatch:
    """vLLM's reload registers each parameter anew, which torch reports at once. Code that writes
    into the tensors shows only in their contents, so those are sampled as well."""

    def __init__(self, modules: list[torch.nn.Module], device: torch.device, sample: bool) -> None:
        self.changed = False
        self.alarm = Path(tempfile.gettempdir(), f"prefixstore-{secrets.token_hex(16)}")
        self._modules = {id(module) for module in modules}
        self._hook = register_module_parameter_registration_hook(self._on_registration)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        weights = [
            weight.detach().view(-1).view(torch.uint8)
            for module in (modules if sample else ())
            for weight in module.parameters(recurse=False)
            if weight.ndim >= 2 and weight.is_contiguous() and weight.device == device
        ]
        everything = [w[len(w) // 2 :][:SAMPLE_BYTES] for w in weights]
        some = everything[:: max(1, len(everything) // QUICK_SAMPLES)]
        self._samples = {
            thorough: (views, torch.cat(views).cpu())
            for thorough, views in ((True, everything), (False, some))
            if views
        }

    def check(self, thorough: bool) -> None:
        if self.changed or not self._samples:
            return
        views, original = self._samples[thorough]
        if self._stream is None:
            now = torch.cat(views)
        else:
            with torch.cuda.stream(self._stream):  # so as not to wait for queued forward passes
                now = torch.cat(views).cpu()
        if not torch.equal(now, original):
            self._raise_alarm()

    def close(self) -> None:
        self._hook.remove()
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
