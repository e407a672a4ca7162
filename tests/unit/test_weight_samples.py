"""The samples that show whether a running engine's weights have changed."""

import subprocess
import sys
from contextlib import closing

import pytest
import torch

from prefixstore.connector.weights import WeightWatch


def test_a_weight_that_wraps_other_tensors_is_sampled_through_them():
    from torch.testing._internal.two_tensor import TwoTensor

    layer, codes = torch.nn.Linear(16, 16), torch.zeros(16, 16)
    layer.weight = torch.nn.Parameter(TwoTensor(codes, torch.ones(16, 16)), requires_grad=False)
    with closing(WeightWatch([layer], torch.device("cpu"), sample=True)) as watch:
        watch.check(thorough=True)
        assert not watch.changed
        codes.fill_(1)
        watch.check(thorough=True)
        assert watch.changed


@pytest.mark.parametrize(
    ("shape", "parts", "axis"),
    [((2560, 256), 10, 0), ((256, 2560), 10, 1), ((512, 16, 64), 512, 0)],
    ids=["rows", "columns", "experts"],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_sample_sees_every_part_of_a_fused_matrix(shape, parts, axis, is_transposed):
    layer, weight = torch.nn.Module(), torch.zeros(shape, dtype=torch.bfloat16)
    stored = weight.transpose(0, 1) if is_transposed else weight
    layer.weight = torch.nn.Parameter(stored, requires_grad=False)
    for part in weight.chunk(parts, axis):
        with closing(WeightWatch([layer], torch.device("cpu"), sample=True)) as watch:
            part.add_(1)
            watch.check(thorough=parts > 16)
            assert watch.changed


COUNT_NEW_THREADS = """
from concurrent.futures import ThreadPoolExecutor
import psutil, torch
from prefixstore.connector.weights import WeightWatch

torch.set_num_threads(2)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(32)))
watch = WeightWatch([model], torch.device("cpu"), sample=True)
with ThreadPoolExecutor(1) as thread:
    for job in (lambda: watch.check(thorough=True), lambda: torch.ones(2**20)):
        before = thread.submit(psutil.Process().num_threads).result()
        thread.submit(job).result()
        print(psutil.Process().num_threads() - before)
"""


def test_a_check_on_another_thread_starts_no_second_thread_pool():
    """It needs a process of its own, because a CPU engine disables `torch.set_num_threads`."""
    printed = subprocess.check_output([sys.executable, "-c", COUNT_NEW_THREADS], text=True)
    by_check, by_control = map(int, printed.splitlines()[-2:])
    assert by_check == 0 < by_control


def test_a_weight_whose_memory_was_freed_is_left_out():
    freed, kept = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
    freed.weight.untyped_storage().resize_(0)
    with closing(WeightWatch([freed, kept], torch.device("cpu"), sample=True)) as watch:
        kept.weight.detach().add_(1)
        watch.check(thorough=True)
        assert watch.changed
