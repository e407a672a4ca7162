"""That each arm of the benchmark is what it claims to be. No timing is asserted."""

import json

import pytest

from commands import command
from miniatures import miniature
from prefixstore.bench.cases import sweep
from prefixstore.bench.plot import plot
from prefixstore.bench.results import ArmResult, BenchReport, CaseResult
from servers import VLLM_ARGS


@pytest.mark.engine
def test_each_arm_caches_what_it_should(tmp_path):
    (tmp_path / "p.txt").write_text("Sort the message into refund, delivery or other. " * 9)
    (tmp_path / "q.csv").write_text(
        "id;text\n" + "".join(f"{n};{n} parcels are late\n" for n in range(9))
    )
    words = ["p.txt", "--requests", "q.csv", "--model", miniature("qwen3.5-small"), "--no-sweep"]
    result = command("bench", *words, "--burst", 2, "--repeats", 2, "--", *VLLM_ARGS, cwd=tmp_path)
    assert result.code == 0, result.err
    (case,) = json.loads((tmp_path / "bench.json").read_text())["cases"]
    length = case["prefix_tokens"]
    assert {arm["arm"]: arm["cached_tokens"] for arm in case["arms"]} == {
        "stock": 0,
        "primed": length // 16 * 16,
        "padded": 640,
        "prefixstore": length,
        "learned": pytest.approx(length, abs=15),
        "suffix": 0,
    }
    assert all(len(arm["repeats"]) == 2 and arm["arm"] in result.out for arm in case["arms"])


def test_the_sweep_brackets_each_cliff_and_is_plotted(tmp_path):
    lengths = [len(case.prefix) for case in sweep(640, 24)]
    assert {176, 639, 641, 1279, 1281, 1376} <= set(lengths)
    arm = ArmResult("stock", 2.0, [1.0, 3.0], 1.0, 1.0, 1.0, 1.0, 0.0, 1.0)
    cases = [CaseResult("", length, 24, True, [arm]) for length in lengths]
    plot(BenchReport("$model$", "0.32", "cpu", 640, 2, 2, cases), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
