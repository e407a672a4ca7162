"""The example alert rules under `promtool test rules`, on what a real engine has counted."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from prefixstore.client.diagnose.figures import ask_engines
from prefixstore.engine.series import COUNTERS, PREFIX
from prefixstore.protocol.channel import sockets_on

ROOT = Path(__file__).parent.parent
PROMTOOL = shutil.which("promtool", path=f"{ROOT}/.lanes/promtool/usr/bin:{os.environ['PATH']}")
MINUTES_BEFORE, MINUTES_AFTER = 120, 25


def counted(store, send):
    """By series, what the engine counts while `send` runs."""

    def totals():
        (amounts,) = ask_engines(sockets_on(store.folder), 0)
        return {(name, label): n for name in COUNTERS for label, n in amounts[name].items()}

    before = totals()
    send()
    return {series: amount - before.get(series, 0) for series, amount in totals().items()}


def assert_alerts(folder, before, after, firing):
    """Each minute counts as `before` did, and later as `after` did. Only these alerts then fire."""
    if PROMTOOL is None:
        pytest.skip("needs promtool: run `scripts/setup promtool`")
    series = []
    for name, label in {*before, *after}:
        labels = f',{COUNTERS[name].label}="{label}"' if COUNTERS[name].label else ""
        first, then = before.get((name, label), 0), after.get((name, label), 0)
        change = first * MINUTES_BEFORE + then
        series.append(
            {
                "series": f'{PREFIX}{name}_total{{model_name="m"{labels}}}',
                "values": f"0+{first}x{MINUTES_BEFORE} {change}+{then}x{MINUTES_AFTER}",
            }
        )

    def at(minute, names):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names]
        expression = 'group by (alertname) (ALERTS{alertstate="firing"})'
        return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": samples}

    checks = [at(MINUTES_BEFORE, ()), at(MINUTES_BEFORE + MINUTES_AFTER, firing)]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    file = folder / "rules-test.yaml"
    file.write_text(yaml.dump({"rule_files": [f"{ROOT}/examples/alerts.yaml"], "tests": [test]}))
    done = subprocess.run([PROMTOOL, "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
