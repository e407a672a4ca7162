"""Everything that needs a GPU, in ten minutes: PACK/run PACK/gpu_figures.py FILE

With no GPU it is a rehearsal on a tiny model, whose figures mean nothing.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import portable

SECONDS = 570


def compare(model: str) -> None:
    """There is time to start one engine, so stock is that engine on an unregistered prefix.
    It runs in this process, so no API server is paid for."""
    from engines import Engine, tokens

    length, new, burst, repeats = (12, 2, 2, 1) if portable.REHEARSAL else (455, 24, 256, 5)
    size = {"max_num_seqs": burst, "kv_cache_memory_bytes": 2 ** (24 if portable.REHEARSAL else 35)}
    size["max_num_batched_tokens"] = 2048 if portable.REHEARSAL else 8192
    with (
        tempfile.TemporaryDirectory() as store,
        Engine(
            model, Path(store), {"device_budget": 2**28}, **size, **portable.ENGINE_ARGS
        ) as engine,
    ):
        engine.register("p", tokens(length, "ours"))
        starts = {
            "stock": tokens(length, "stock"),
            "prefixstore": tokens(length, "ours"),
            "suffix": [],
        }
        rates: dict[str, list[float]] = {arm: [] for arm in starts}
        for repeat in range(repeats + 1):
            for arm, start in starts.items():
                prompts = [start + tokens(new, (repeat, n)) for n in range(burst)]
                began = time.perf_counter()
                answers = engine.ask_all(prompts, max_tokens=1, logprobs=0)
                rates[arm].append(burst / (time.perf_counter() - began))
                assert {each.cached for each in answers} == {length * (arm == "prefixstore")}
        for arm, (_, *found) in rates.items():
            ratios = sorted(a / b for a, b in zip(found, rates["stock"][1:], strict=True))
            median = sorted(found)[len(found) // 2]
            print(f"FIGURE {arm}: {median:.1f} requests/s, {ratios[len(ratios) // 2]:.2f} x stock")


def main(report: Path) -> int:
    deadline, failed = time.monotonic() + SECONDS, False
    with tempfile.TemporaryDirectory() as folder, report.open("w") as out:
        small, large = ("tiny", "tiny") if portable.REHEARSAL else ("0.8B", "4B")
        os.environ["PREFIXSTORE_TEST_MODEL"] = f"{folder}/{small}"
        pytest = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
        requests = ["--requests", "1"] if portable.REHEARSAL else []
        # Each has its own share of the time, so that one that hangs spares the rest.
        steps = [
            (60, [*pytest, "tests/gpu/test_cuda_transfer.py"]),
            (60, ["scripts/benchmarks/transfer.py", *requests]),
            (60, ["scripts/shapes.py", large, f"{folder}/{large}"]),
            (40, ["scripts/shapes.py", small, f"{folder}/{small}"]),
            (150, [*pytest, "-v", "tests/gpu/test_serving.py"]),
            (200, [__file__, "--compare", f"{folder}/{large}"]),
            (SECONDS, [*pytest, "-v", "tests/gpu/test_cuda_engine.py"]),
        ]
        where = (
            "no GPU: a rehearsal" if portable.REHEARSAL else portable.torch.cuda.get_device_name()
        )
        print(f"On {where}. These kernels are slower than FlashAttention.", file=out)
        for share, words in steps:
            began = time.monotonic()
            limit = max(1, min(share * (1 + 2 * portable.REHEARSAL), deadline - began))
            line = ["timeout", "-s", "KILL", f"{limit:.0f}", sys.executable, *words]
            done = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            figures = [each[7:] for each in done.stdout.splitlines() if each.startswith("FIGURE ")]
            print(f"\n$ {' '.join(words)}", file=out)
            print("\n".join(figures) or done.stdout[-6000:].strip(), file=out)
            print(
                f"exit {done.returncode} after {time.monotonic() - began:.0f} s",
                file=out,
                flush=True,
            )
            failed |= bool(done.returncode)
    print(report.read_text())
    return int(failed)


if __name__ == "__main__":
    sys.exit(compare(sys.argv[2]) if sys.argv[1] == "--compare" else main(Path(sys.argv[1])))
