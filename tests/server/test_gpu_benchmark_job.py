"""The GPU benchmark's first job on CPU, as on a machine that has never reached the hub."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from servers import VLLM_ARGS

pytestmark = pytest.mark.engine
SCRIPTS = Path(__file__).parents[2] / "scripts"
# The default's own path, but for the size of the seeded model.
SMALLER = (
    "import sys, gpu, shapes; "
    "gpu.real_or_seeded = lambda _, *rest, **more: shapes.real_or_seeded('small', *rest, **more); "
    "sys.exit(gpu.main(sys.argv[1:]))"
)


def test_the_readmes_command_is_checked_and_timed_with_no_hub(tmp_path):
    paths = [str(SCRIPTS), str(SCRIPTS / "benchmarks"), os.environ["PYTHONPATH"]]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    words = ["readme", "--queries", "4", "--clients", "4", "--seconds", "0.3", "--repeats", "1"]
    line = [sys.executable, "-c", SMALLER, *words, "--output", tmp_path, "--", *VLLM_ARGS]
    done = subprocess.run(line, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    report = (tmp_path / "report.md").read_text()
    assert "vision_config" in (tmp_path / "seeded-4B" / "config.json").read_text()
    assert f"prefixstore serve {tmp_path / 'seeded-4B'} --learn --enforce-eager" in report
    assert "4 of 4 queries hit" in report
    assert re.search(r"\| Hits .* accepted \|\n\| Control.* rejected \|", report)
    assert "Accuracy" not in report
    run, _, model, _, cached, *_ = report.splitlines()[-1].strip("| ").split(" | ")
    assert run.startswith("readme")
    assert model.startswith("seeded weights")
    assert 455 - 15 <= int(cached) <= 455
