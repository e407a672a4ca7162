"""Running every arm of every case, interleaved, on servers that are all up at once."""

import itertools
import json
import secrets
import shutil
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from prefixstore.bench import cases
from prefixstore.bench.cases import ARMS, MATCH_UNIT, Case
from prefixstore.bench.load import Burst, send, wait_until_at_rest
from prefixstore.bench.results import BenchReport, CaseResult, summarise
from prefixstore.client.building import service
from prefixstore.client.diagnose.proof import prove_if_needed
from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.live_engine import find_engine
from prefixstore.common import arguments
from prefixstore.common.errors import PrefixStoreError
from prefixstore.common.options import ConnectorOptions
from prefixstore.common.progress import Progress
from prefixstore.prompts.prompt import Prompt
from prefixstore.server.launch.commandline import expanded
from prefixstore.server.launch.guardians import private_folder
from prefixstore.server.launch.process import private_server
from prefixstore.server.launch.target import connector_arguments
from prefixstore.server.launch.vllm_flags import (
    BUILD_BEFORE_SERVING,
    RENDER_ROUTE,
    worker_arguments,
)
from prefixstore.store.records import Settings
from prefixstore.store.store import Store

_TEACHING_REQUESTS = 4


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Prompt]
    queries: Sequence[str]
    lengths: Sequence[int]
    sweep: bool
    arms: Sequence[str]
    suffix_tokens: int
    output_tokens: int
    requests: int
    repeats: int
    concurrency: int


def run(settings: Settings, work: Workload, progress: Progress) -> BenchReport:
    with private_folder() as scratch, ExitStack() as stack:
        store = Store(scratch / "store")
        store.folder.create()
        engines = {ARMS[arm] for arm in work.arms}
        shared = _shared_arguments(expanded(settings.vllm_args), len(engines))
        servers: dict[str, Client] = {}

        def start(engine: str, vllm_args: Sequence[str]) -> None:
            progress.note(f"Starting the {engine} server.")
            servers[engine] = stack.enter_context(
                private_server(["serve"], settings.model, vllm_args)
            )

        options = ConnectorOptions(store.path, settings.device_budget, settings.host_budget)
        start("prefixstore", [*connector_arguments(options, shared), *worker_arguments(shared)])
        live = find_engine(store.folder, servers["prefixstore"])
        prove_if_needed(live)
        engine = live.facts.fingerprint
        if engine.recurrent and engine.is_on_cpu and "--block-size" not in arguments.flags(shared):
            # Unless told, a CPU server splits prefills at the wrong places, and caches less.
            shared += ["--block-size", str(engine.block_size)] if engine.block_size else []
        start("stock", shared)
        if "primed" in engines:
            checkpoint = ["--enable-mamba-shared-prefix-checkpoint"] * engine.recurrent
            try:
                start("primed", [*shared, "--prefix-match-unit", str(MATCH_UNIT), *checkpoint])
            except PrefixStoreError as error:
                progress.note(f"Leaving out the primed arm. {error}")

        if "learned" in engines:
            learning = ConnectorOptions(scratch / "empty", learn=True)
            start(
                "learned",
                [
                    *connector_arguments(learning, shared),
                    *BUILD_BEFORE_SERVING,
                    *worker_arguments(shared),
                ],
            )

        client = servers["prefixstore"]
        todo = [cases.real(p, work.queries, client, work.suffix_tokens) for p in work.prompts]
        todo += [cases.synthetic(length, work.suffix_tokens) for length in work.lengths]
        todo += cases.sweep(engine.block_size, work.suffix_tokens) if work.sweep else []
        # Common, because every burst has a salt of its own.
        prompts = [
            Prompt(f"case {i}", json.dumps({"prompt_token_ids": case.prefix}), common=True)
            for i, case in enumerate(todo)
        ]
        service.register(store, prompts, Settings(), service.OnRunningEngine(live))
        filler = client.render({"prompt": " the", "add_special_tokens": False})[-1]
        trials = [_Trial(case, servers, work, engine.block_size, filler) for case in todo]
        for server in servers.values():
            wait_until_at_rest(server)
        # Each pass visits every case, so a machine's drift cannot bend the plot's curves.
        for trial in progress.over("Measuring", trials * work.repeats):
            trial.repeat()
    results = [trial.result() for trial in trials]
    version, device = engine.fields["vllm"], engine.fields["device"]
    return BenchReport(
        settings.model, version, device, engine.block_size, work.requests, work.concurrency, results
    )


def _shared_arguments(vllm_args: Sequence[str], engines: int) -> list[str]:
    shared = [
        *arguments.without(vllm_args, "--disable-log-stats"),
        *RENDER_ROUTE,
        "--disable-uvicorn-access-log",
    ]
    shared.append("--enable-prompt-tokens-details")
    if "--gpu-memory-utilization" not in arguments.flags(vllm_args):
        shared += [
            "--gpu-memory-utilization",
            f"{(0.84 if shutil.which('nvidia-smi') else 0.6) / engines:.2f}",
        ]
    return shared


class _Trial:
    """One case's measurements so far."""

    def __init__(
        self, case: Case, servers: dict[str, Client], work: Workload, block_size: int, filler: int
    ) -> None:
        self._case, self._work, self._filler = case, work, filler
        self._servers = {arm: servers[ARMS[arm]] for arm in work.arms if ARMS[arm] in servers}
        self._starts = {arm: case.start(arm, block_size, filler) for arm in self._servers}
        self._firsts: dict[str, list[float]] = defaultdict(list)
        self._bursts: dict[str, list[Burst]] = defaultdict(list)
        self._lengths: list[int] = []
        self._salt = secrets.token_hex(8)

    def repeat(self) -> None:
        """A new salt for each burst gives it an empty cache, so each has a first request."""
        case, work, arms = self._case, self._work, list(self._servers)
        first, second, *suffixes = itertools.islice(case.suffixes, work.requests + 2)
        self._lengths += map(len, suffixes)
        turn = len(self._bursts["stock"]) % len(arms)
        for arm in arms[turn:] + arms[:turn]:
            prompts = [self._starts[arm] + each for each in (first, second, *suffixes)]
            if arm == "learned":
                self._measure_learned(self._servers[arm], prompts)
            else:
                self._measure(arm, prompts)
            wait_until_at_rest(self._servers[arm])

    def _measure(self, arm: str, prompts: list[list[int]]) -> None:
        server, work, salt = self._servers[arm], self._work, secrets.token_hex(8)
        first, second, *timed = prompts
        opening = self._case.primer(self._filler) if arm == "primed" else first
        self._firsts[arm] += send(server, [opening], salt, 1, 1).first_token_seconds
        send(server, [second], salt, 1, 1)  # vLLM learns of a shared prefix from two
        burst = send(server, self._as_sent(timed), salt, work.concurrency, work.output_tokens)
        self._bursts[arm].append(burst)

    def _as_sent(self, prompts: list[list[int]]) -> Sequence[str | list[int]]:
        """As text wherever that gives the same tokens, so that tokenising is paid for."""
        stock = self._servers["stock"]
        texts = [stock.decode(each) for each in prompts] if self._case.is_text else []
        again = [stock.render({"prompt": text, "add_special_tokens": False}) for text in texts]
        return texts if again == prompts else prompts

    def _measure_learned(self, server: Client, prompts: list[list[int]]) -> None:
        """It keeps one salt, so only the first repeat has a first request, and teaches."""
        if not self._firsts["learned"]:
            for suffix in itertools.islice(self._case.suffixes, _TEACHING_REQUESTS):
                taught = send(server, [self._case.prefix + suffix], self._salt, 1, 1)
                self._firsts["learned"] = self._firsts["learned"] or taught.first_token_seconds
        work = self._work
        burst = send(
            server, self._as_sent(prompts[2:]), self._salt, work.concurrency, work.output_tokens
        )
        self._bursts["learned"].append(burst)

    def result(self) -> CaseResult:
        case, stock = self._case, self._bursts["stock"]
        arms = [
            summarise(arm, self._firsts[arm], self._bursts[arm], stock) for arm in self._servers
        ]
        return CaseResult(
            case.name, len(case.prefix), statistics.mean(self._lengths), case.sweep, arms
        )
