"""The GPU benchmark's jobs. Each has a new store and its own server, and needs no other job."""

import json
import random
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpu_answers import check_answers
from gpu_processes import output_of
from gpu_report import NO_CARD, Report
from gpu_servers import Body, Server, cached_tokens, running
from gpu_task import ONE_TOKEN, Task, chat
from gpu_timing import Loads, Pace, Timing, time_loads
from workloads import random_tokens

from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.starts import common_length
from shapes import Model

_MODULES = {"prefixstore": "prefixstore_cli", "vllm": "vllm.entrypoints.cli.main"}
# For every job but `readme`.
_TUNED = (
    *("--max-model-len", "4096", "--language-model-only"),
    *("--disable-uvicorn-access-log", "--enable-prompt-tokens-details"),
)
_NO_FLASHINFER = "FlashInfer kernels are disabled"
_UNIT, _MOST_TO_LEARN = 16, 40
PREFIX, NEW_TOKENS = random_tokens(455), 24
WHOLE, SUFFIX = f"{len(PREFIX)} + {NEW_TOKENS}", f"{NEW_TOKENS} alone"
_RANDOM = random.Random(0)


@dataclass(frozen=True)
class Setup:
    """What all the jobs of one call share."""

    model: Model
    task: Task
    card: str
    front_end: str
    vllm_args: Sequence[str]
    queries: int
    tolerance: float
    pace: Pace


class Run:
    """One run of one job. A failed check is noted in `problems`, and the job still gets timed."""

    def __init__(self, name: str, setup: Setup, report: Report, folder: Path, log: Path) -> None:
        self.setup, self.report, self.folder, self.log = setup, report, folder, log
        self.front_end = setup.front_end
        self.problems: list[str] = []
        self._name = name

    @property
    def tuned(self) -> list[str]:
        return [*_TUNED, *self.setup.vllm_args]

    def command(self, *words: str) -> str:
        return output_of(self._line(words), self._env(), self.log)

    @contextmanager
    def server(self, *words: str) -> Iterator[Server]:
        shown = shlex.join(arguments.without_secrets(words))
        self.report.add(f"With vLLM's {self.front_end.title()} front end:\n\n```sh\n{shown}\n```")
        began = time.monotonic()
        with running(self._line(words), self._env(), self.log) as server:
            self.report.add(f"It started in {time.monotonic() - began:.0f} s.")
            if _NO_FLASHINFER in self.log.read_text(errors="replace"):
                self.report.add(f"**{_NO_FLASHINFER}**, so vLLM is slower. Its log says why.")
            yield server

    def prompt_files(self) -> list[str]:
        task, ids = self.folder / "task.txt", self.folder / "ids.json"
        task.write_text(self.setup.task.system)
        ids.write_text(json.dumps({"prompt_token_ids": PREFIX}))
        return [str(task), str(ids)]

    def new_chat(self, with_prompt: bool = True) -> Body:
        """A number keeps each query from repeating an earlier one."""
        task = self.setup.task
        query = f"{_RANDOM.choice(task.queries).text} ({_RANDOM.randrange(1000)})"
        return chat(task.system if with_prompt else "", query)

    def teach(self, server: Server) -> None:
        for number in range(1, _MOST_TO_LEARN + 1):
            if cached := cached_tokens(server.ask(self.new_chat())):
                self.report.add(f"Request {number} was the first to hit, with {cached} tokens.")
                return
        self.problems.append(f"Nothing was learned from {_MOST_TO_LEARN} requests.")

    def check_answers(self, server: Server) -> None:
        task, is_real = self.setup.task, not self.setup.model.is_seeded
        queries = task.sample(self.setup.queries)
        check = check_answers(server.ask, task.system, queries, self.setup.tolerance, is_real)
        self.report.add(check.summary())
        if is_real:
            self.report.add(check.accuracy(task))
        self.problems += check.problems()

    def time(self, server: Server, more: Loads | None = None) -> Timing:
        loads = {WHOLE: after(PREFIX), SUFFIX: after([]), "chat": self.new_chat, **(more or {})}
        timing = time_loads(server, loads, self.setup.pace)
        self.report.add(timing.table())
        return timing

    def time_against_target(self, server: Server) -> None:
        timing = self.time(server)
        if not timing.cached(WHOLE):
            self.problems.append(f"No request of {WHOLE} tokens hit.")
        self.report.add_ratio(
            self._name + (" (failed)" if self.problems else ""),
            self.setup.card,
            self.setup.model.description,
            self.front_end.title(),
            timing.cached(WHOLE),
            timing.ratios(WHOLE, SUFFIX),
        )

    def _line(self, words: Sequence[str]) -> list[str]:
        return [sys.executable, "-m", _MODULES[words[0]], *words[1:]]

    def _env(self) -> dict[str, str]:
        rust = str(int(self.front_end == "rust"))
        return {"PREFIXSTORE_STORE": str(self.folder / "store"), "VLLM_USE_RUST_FRONTEND": rust}


def after(prefix: list[int]) -> Callable[[], Body]:
    return lambda: ONE_TOKEN | {"prompt": prefix + random_tokens(NEW_TOKENS)}


def readme(run: Run) -> None:
    """The README's command, with vLLM's defaults: the vision tower and the full length."""
    run.front_end = "python"
    words = ["prefixstore", "serve", run.setup.model.name, "--learn", *run.setup.vllm_args]
    with run.server(*words) as server:
        run.teach(server)
        run.check_answers(server)
        run.time_against_target(server)
        run.report.add(
            f"```console\n$ prefixstore status\n{run.command('prefixstore', 'status')}\n```"
        )


def registered(run: Run) -> None:
    """`register`, then `serve`. Every query must hit, from the first."""
    model = run.setup.model.name
    run.command("prefixstore", "register", *run.prompt_files(), "--model", model, "--", *run.tuned)
    with run.server("prefixstore", "serve", model, *run.tuned) as server:
        run.check_answers(server)
        run.time_against_target(server)


def alone(run: Run) -> None:
    """`vllm serve` with the connector alone, and `register --url`. Every query must hit."""
    register = ["prefixstore", "register", *run.prompt_files()]
    run.command(*register, "--no-build")  # the connector needs a store to start on
    with _vllm(run, "--kv-transfer-config", run.command("prefixstore", "config")) as server:
        run.command(*register, "--url", server.url)
        run.check_answers(server)
        run.time(server)


def learned(run: Run) -> None:
    """`vllm serve` with the connector alone, which learns."""
    config = run.command("prefixstore", "config", "--learn")
    with _vllm(run, "--kv-transfer-config", config) as server:
        run.teach(server)
        run.check_answers(server)
        run.time_against_target(server)


def stock(run: Run) -> None:
    """vLLM's own prefix caching, also with the prompt padded to a whole block."""
    with _vllm(run) as server:
        padded = random_tokens(-len(PREFIX) % server.block_size()) + PREFIX
        more = {
            f"padded to {len(padded)} + {NEW_TOKENS}": after(padded),
            "chat, no prompt": lambda: run.new_chat(with_prompt=False),
        }
        run.time(server, more)


def primed(run: Run) -> None:
    """--prefix-match-unit, after the request that makes vLLM keep the prompt."""
    flags = ("--prefix-match-unit", str(_UNIT), "--enable-mamba-shared-prefix-checkpoint")
    with _vllm(run, *flags) as server:
        chats = [server.tokenize(run.new_chat()) for _ in range(9)]
        shared = min(common_length(chats[0], each) for each in chats)
        for prefix in (PREFIX, chats[0][:shared]):
            # vLLM keeps a state at a prompt's last unit, so this one ends just past that.
            server.ask(ONE_TOKEN | {"prompt": [*prefix[: len(prefix) // _UNIT * _UNIT], 300]})
        run.time(server)


def kernels(run: Run) -> None:
    """A request's GPU time, by kind of kernel. It has no server, and ignores VLLM_ARGS."""
    if run.setup.card == NO_CARD:
        raise PrefixStoreError("This job needs a GPU, and nvidia-smi finds none.")
    line = [sys.executable, str(Path(__file__).with_name("gpu_kernels.py")), run.setup.model.name]
    run.report.add(f"```text\n{output_of(line, {}, run.log)}\n```")


def _vllm(run: Run, *flags: str) -> AbstractContextManager[Server]:
    return run.server("vllm", "serve", run.setup.model.name, *run.tuned, *flags)


Job = Callable[[Run], None]
JOBS: dict[str, Job] = {
    job.__name__: job for job in (readme, registered, alone, learned, stock, primed, kernels)
}
