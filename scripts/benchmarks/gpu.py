"""prefixstore on a GPU as its users run it, beside stock, primed and padded vLLM.

Each job starts its own server, and adds its figures to report.md in the output folder. A job that
fails does not stop the others, but makes the exit status 1. Arguments after `--` go to vLLM.
"""

import argparse
import math
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from gpu_answers import TOLERANCE
from gpu_jobs import JOBS, Job, Run, Setup
from gpu_report import Report, card, cores, software
from gpu_task import banking77, example_task
from gpu_timing import Pace

from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError, UsageError
from prefixstore.server.launch.guardians import private_folder
from prefixstore.server.launch.models import require_model
from shapes import Model, named_model, real_or_seeded

_JOB_MINUTES = 8


def run_jobs(jobs: Mapping[str, Job], setup: Setup, report: Report) -> list[str]:
    """The names of those that failed."""
    return [name for name, job in jobs.items() if not _run_job(name, job, setup, report)]


def _run_job(name: str, job: Job, setup: Setup, report: Report) -> bool:
    title = f"{name}, {time.strftime('%Y-%m-%d %H:%M:%S')}"
    log = report.path.with_name(f"{name}-{time.strftime('%Y%m%d-%H%M%S')}.log")
    report.add(f"## {title}\n\n{_conditions(setup)}")
    began = time.monotonic()
    with private_folder() as folder:
        run = Run(title, setup, report, folder, log)
        try:
            job(run)
        except KeyboardInterrupt:
            report.add("**Stopped** before its end.")
            raise
        except PrefixStoreError as error:
            run.problems.append(str(error))
        except Exception as error:  # not even a bug of ours may cost the other jobs
            run.problems.append(f"{type(error).__name__}: {error}")
            with log.open("a") as file:
                traceback.print_exc(file=file)
    minutes = (time.monotonic() - began) / 60
    took = f"{minutes:.1f} minutes"
    if minutes > _JOB_MINUTES:
        took += f", more than the {_JOB_MINUTES} that a job should take"
    if run.problems:
        where = f"\n\nIts log is {log}." if log.exists() else ""
        report.add(f"**Failed** after {took}. {' '.join(run.problems)}{where}")
    else:
        report.add(f"**Passed** in {took}.")
    return not run.problems


def _conditions(setup: Setup) -> str:
    pace = setup.pace
    return (
        f"- Machine: {setup.card}; {cores()} CPU cores\n"
        f"- Versions: {software()}\n"
        f"- Model: {setup.model.description}\n"
        f"- Task: {setup.task.name}, with thinking off\n"
        f"- Timing: {pace.clients} clients, {pace.repeats} repeats of {pace.seconds:g} s"
    )


def _parse(words: Sequence[str]) -> argparse.Namespace:
    jobs = "\n".join(f"  {name:<11} {job.__doc__}" for name, job in JOBS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/gpu",
        usage="%(prog)s [OPTIONS] [JOB...] [-- VLLM_ARGS]",
        description=f"{__doc__}\njobs:\n{jobs}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help="Default: all.")
    add("--model", help="Default: Qwen/Qwen3.5-4B, or seeded weights if the hub is out of reach.")
    add("--banking77", type=Path, metavar="FOLDER", help="Default: the task in examples/.")
    add("--queries", type=int, default=200, help="The most to compare. Default: 200.")
    add("--tolerance", type=float, default=TOLERANCE, help=f"In nats. Default: {TOLERANCE}.")
    add("--front-end", choices=("rust", "python"), help="Default: rust, if vLLM has it.")
    add("--clients", type=int, default=768, help="Requests in flight. Default: 768.")
    add("--seconds", type=float, default=3, help="Of each repeat of each load. Default: 3.")
    add("--repeats", type=int, default=3, help="Default: 3.")
    add("--output", type=Path, default=Path(".gpu-benchmark"), help="Default: .gpu-benchmark.")
    options = parser.parse_intermixed_args(words)
    if unknown := [name for name in options.jobs if name not in JOBS]:
        parser.error(f"{unknown[0]!r} is not a job. They are {', '.join(JOBS)}.")
    for name in ("queries", "tolerance", "clients", "seconds", "repeats"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be a number above 0.")
    return options


def _front_end(wanted: str | None) -> str:
    if (vllm := find_spec("vllm")) is None or vllm.origin is None:
        raise UsageError("This Python has no vLLM. Run scripts/gpu, which installs it.")
    has_rust = any(Path(vllm.origin).parent.glob("vllm-rs*"))
    if wanted == "rust" and not has_rust:
        raise UsageError("This vLLM has no Rust front end. Leave out --front-end.")
    return wanted or ("rust" if has_rust else "python")


def _model(options: argparse.Namespace, vllm_args: Sequence[str]) -> Model:
    if options.model is None:
        return real_or_seeded("4B", options.output / "seeded-4B", vision=True)
    require_model(options.model, vllm_args)
    return named_model(options.model)


def _benchmark(options: argparse.Namespace, vllm_args: Sequence[str]) -> int:
    if taken := [flag for flag in arguments.flags(vllm_args) if flag in arguments.LISTENER]:
        raise UsageError(f"The benchmark decides how its servers listen. Leave out {taken[0]}.")
    task = banking77(options.banking77) if options.banking77 else example_task()
    front_end = _front_end(options.front_end)
    options.output = options.output.absolute()
    options.output.mkdir(parents=True, exist_ok=True)
    report = Report(options.output / "report.md")
    setup = Setup(
        model=_model(options, vllm_args),
        task=task,
        card=card(),
        front_end=front_end,
        vllm_args=vllm_args,
        queries=options.queries,
        tolerance=options.tolerance,
        pace=Pace(options.clients, options.seconds, options.repeats),
    )
    failed = run_jobs({name: JOBS[name] for name in options.jobs or JOBS}, setup, report)
    print(f"{report.ending()}\n\nThe report is {report.path}.", flush=True)
    if failed:
        print(f"Error: these jobs failed: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else 0


def main(words: list[str]) -> int:
    ours = words[: words.index("--")] if "--" in words else words
    try:
        return _benchmark(_parse(ours), words[len(ours) + 1 :])
    except (PrefixStoreError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("Stopped. The report keeps what was measured.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
