"""The copy path on synthetic caches of real shapes. Needs torch and Triton, and no vLLM.

    python scripts/benchmarks/transfer.py [--requests 1 4 16 64 256]

Each step copies one 455-token state into every request's blocks. It is compared with a `copy_` for
each layer of each request, and with one contiguous copy of the same bytes.
"""

import argparse
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial

import psutil
import torch

from prefixstore.engine.states.copy_plan import CopyPlanner, Injection
from prefixstore.protocol.orders import TIERS, Slot
from prefixstore.store.records import Group
from prefixstore.worker.copier import make_copier
from prefixstore.worker.layout import CacheLayout, Layer
from prefixstore.worker.tiers import Tiers

# name: (layers in each of four groups, KV heads, linear value heads)
MODELS = {"Qwen3.5-0.8B": (6, 2, 16), "Qwen3.5-4B": (8, 4, 32)}
TOKENS, REPEATS = 455, 15
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CUDA = DEVICE.type == "cuda"


def timed(jobs: dict[str, Callable[[], object]]) -> dict[str, list[tuple[float, float]]]:
    """Interleaved repeats of each job's host time and, on CUDA, device time."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
    for _ in range(REPEATS + 1):
        for name, job in jobs.items():
            if CUDA:
                begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                torch.cuda._sleep(2_000_000)  # so that launching is not counted as device time
                begin.record()
            started = time.perf_counter()
            job()
            host = total = time.perf_counter() - started
            if CUDA:
                end.record()
                end.synchronize()
                total = begin.elapsed_time(end) / 1000
            times[name].append((host, total))
    return {name: each[1:] for name, each in times.items()}


def measure(model: str, requests: int) -> str:
    layers, kv_heads, value_heads = MODELS[model]
    recurrent = value_heads * 128 * 128 * 4 + (2 * 16 + value_heads) * 128 * 3 * 2
    per_token = kv_heads * 256 * 2 * 2
    block = -(-recurrent // (per_token * 16)) * 16
    page, blocks = block * per_token, 4 * requests + 1
    free = torch.cuda.mem_get_info()[0] if CUDA else psutil.virtual_memory().available
    if 2 * layers * blocks * page > 0.85 * free:
        return f"{model:13}{requests:5}  does not fit in memory twice"

    # As in vLLM: groups overlay one allocation, and recurrent pages are padded to one size.
    raw = torch.ones(layers, blocks, page, dtype=torch.uint8, device=DEVICE)
    views = [[layer[:, :size] for layer in raw] for size in (recurrent,) * 3 + (page,)]
    layout = CacheLayout([[Layer(view) for view in group] for group in views])
    groups = [Group("recurrent", 0, size) for size in layout.page_bytes[:3]]
    groups.append(Group("attention", block, layout.page_bytes[3]))
    size = sum(layout.page_bytes)
    tiers = Tiers(DEVICE, size, size)
    for slab in tiers.slabs.values():
        slab.fill_(7)
    copy, planner = make_copier(layout, tiers), CopyPlanner(groups, [block] * 4)
    order = (torch.randperm(blocks - 1) + 1).view(requests, 4, 1).tolist()

    hits = {
        tier: [
            Injection(Slot(tier, 0, size, ""), TOKENS, 0, 1 + n % 48, t)
            for n, t in enumerate(order)
        ]
        for tier in TIERS
    }
    on_device, on_host = planner.injection(hits["device"]), planner.injection(hits["host"])
    pieces = tiers.slabs["device"].split([view.shape[1] for group in views for view in group])
    flat = torch.ones(size * requests, dtype=torch.uint8, device=DEVICE)

    def per_layer() -> None:
        for tables in order:
            targets = (v[t[0]] for group, t in zip(views, tables, strict=True) for v in group)
            for target, piece in zip(targets, pieces, strict=True):
                target.copy_(piece)

    jobs: dict[str, Callable[[], object]] = {
        "ours": lambda: copy(on_device),
        "loop": per_layer,
        "contiguous": lambda: raw.view(-1)[: len(flat)].copy_(flat),
    }
    if CUDA:
        jobs["host"] = lambda: copy(on_host)
        jobs["bus"] = lambda: flat[:size].copy_(tiers.slabs["host"], non_blocking=True)
    times = timed(jobs)
    tiers.close()

    def ratio(ours: str, other: str) -> str:
        ratios = [b[1] / a[1] for a, b in zip(times[ours], times[other], strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"

    host, total = (statistics.median(each) for each in zip(*times["ours"], strict=True))
    plan = partial(planner.injection, hits["device"])
    planning = statistics.median(timeit.repeat(plan, number=1, repeat=101))
    line = f"{model:13}{requests:5}{size * requests / total / 2**30:8.1f} GiB/s"
    line += f"  x contiguous {ratio('ours', 'contiguous')}  x loop {ratio('ours', 'loop')}"
    line += f"  {total / requests * 1e6:.0f} us/request  plan {planning * 1e6:.0f} us"
    if CUDA:
        line += f"  launch {host * 1e6:.0f} us  host tier x PCIe copy {ratio('host', 'bus')}"
    return line


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    counts = parser.parse_args().requests
    print(torch.cuda.get_device_name() if CUDA else f"CPU, {torch.get_num_threads()} threads")
    for name in MODELS:
        for count in counts:
            print(measure(name, count), flush=True)
            torch.cuda.empty_cache()
