"""The GPU benchmark's decisions, with made-up servers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from gpu_answers import TOLERANCE, check_answers
from gpu_jobs import JOBS, SUFFIX, WHOLE, Run, Setup
from gpu_processes import output_of
from gpu_report import NO_CARD, Report
from gpu_servers import Load, Server, running
from gpu_task import Query, Task, banking77, example_task
from gpu_timing import Pace, Timing, time_loads

import gpu
import shapes
from prefixstore.common.errors import PrefixStoreError
from servers import is_alive

SYSTEM = "Sort this message."
QUERIES = [Query("one", "card_arrival"), Query("two", "refund"), Query("three", "refund")]
TASK = Task("test", SYSTEM, ["card_arrival", "refund", "refund_late"], QUERIES)
SCRIPTS = Path(shapes.__file__).parent


def model(hit_error=0.0, prompt_effect=3.0, cached=9, hit_text="Refund.", cold_cached=0):
    """Answers chats. A hit, or another system prompt, moves one log-probability by so much."""

    def ask(body):
        assert body["chat_template_kwargs"] == {"enable_thinking": False}
        is_cold, is_wrong = "cache_salt" in body, body["messages"][0]["content"] != SYSTEM
        moved = prompt_effect * is_wrong if is_cold else hit_error
        top = [{"token": "a", "logprob": -1}, {"token": "b", "logprob": -2 - moved}]
        choice = {
            "message": {"content": "card arrival" if is_cold else hit_text},
            "logprobs": {"content": [{"top_logprobs": top}]},
        }
        details = {"cached_tokens": cold_cached if is_cold else cached}
        return {"choices": [choice], "usage": {"prompt_tokens_details": details}}

    return ask


def checked(**behaviour):
    return check_answers(model(**behaviour), SYSTEM, QUERIES, TOLERANCE, whole_labels=True)


class TestAnswers:
    def test_rounding_is_accepted_and_the_control_is_shown_to_be_rejected(self):
        check = checked(hit_error=TOLERANCE - 0.01)
        hits, control = check.summary().splitlines()[-2:]
        assert check.problems() == []
        assert hits.endswith("| 0.49 | 0 | accepted |")
        assert control.endswith("| 3.00 | 3 | rejected |")

    @pytest.mark.parametrize(
        ("behaviour", "problem"),
        [
            ({"hit_error": TOLERANCE + 0.01}, "3 of 3 hits disagree"),
            ({"hit_error": float("nan")}, "3 of 3 hits disagree"),
            ({"prompt_effect": TOLERANCE - 0.01}, "The control passed"),
            ({"cached": 0}, "3 of 3 queries missed"),
        ],
    )
    def test_each_fault_fails_the_check(self, behaviour, problem):
        (found,) = checked(**behaviour).problems()
        assert problem in found

    def test_a_cold_request_that_hit_is_no_reference(self):
        with pytest.raises(PrefixStoreError, match="new cache_salt"):
            checked(cold_cached=9)

    def test_accuracy_is_counted_apart_for_hits_and_cold_answers(self):
        assert "66.7% with hits (2 of 3), and 33.3% without (1 of 3)" in checked().accuracy(TASK)

    @pytest.mark.parametrize(
        ("answer", "label"),
        [
            ("The intent is **Refund**, not card_arrival.", "refund"),
            ("refund_late", "refund_late"),
            ("refunds", None),
        ],
    )
    def test_an_answer_means_the_first_label_that_it_names(self, answer, label):
        assert TASK.label_in(answer) == label

    def test_the_example_queries_have_their_labels(self):
        labels = {query.text: query.label for query in example_task().queries}
        assert labels["The teapot arrived in three pieces."] == "item_damaged"
        assert labels["Let me speak to a real person, please."] == "human_agent"

    def test_banking77_is_read_with_line_breaks_in_its_queries(self, tmp_path):
        (tmp_path / "categories.json").write_text('["lost", "found"]')
        (tmp_path / "test.csv").write_text('text,category\n"My\ncard",lost\n')
        task = banking77(tmp_path)
        assert task.system.endswith("lost, found")
        assert task.sample(200) == [Query("My\ncard", "lost")]


@pytest.fixture
def report(tmp_path):
    return Report(tmp_path / "report.md")


@pytest.fixture
def setup():
    named = shapes.named_model("some/model")
    return Setup(named, example_task(), "H100", "python", (), 3, TOLERANCE, Pace(2, 0.01, 2))


class TestReport:
    def test_it_grows_across_calls_and_ends_with_every_ratio(self, report):
        report.add("The first call.")
        report.add_ratio("one", "H100", "model", "Rust", 455, [0.9, 0.96, 0.97])
        later = Report(report.path)
        later.add_ratio("two", "H100", "model", "Rust", 448, [0.949])
        later.add_ratio("three", NO_CARD, "model", "Rust", 448, [1.0])
        later.add("The second call.")
        body, ending = report.path.read_text().split("## Ratio to the suffix alone")
        assert body.endswith("The first call.\n\nThe second call.\n\n")
        assert ending.splitlines()[-3:] == [
            "| one | H100 | model | Rust | 455 | 0.960 (0.900 to 0.970) | met |",
            "| two | H100 | model | Rust | 448 | 0.949 (0.949 to 0.949) | missed |",
            "| three | no GPU | model | Rust | 448 | 1.000 (1.000 to 1.000) | does not apply |",
        ]

    def test_a_ratio_pairs_the_rates_of_one_round(self):
        rates = [(90, 100), (20, 40)]
        rounds = [{WHOLE: Load(a, 1, 455), SUFFIX: Load(b, 1, 0)} for a, b in rates]
        assert Timing(rounds, {}).ratios(WHOLE, SUFFIX) == [0.9, 0.5]


class TestJobs:
    def test_the_readmes_command_comes_first(self):
        assert next(iter(JOBS)) == "readme"

    def test_a_failed_job_leaves_the_others_to_run(self, monkeypatch, tmp_path, capsys):
        def refused(run):
            run.report.add("A figure from before the failure.")
            raise PrefixStoreError("The server did not start.")

        jobs = {
            "refused": refused,
            "buggy": lambda run: {}["usage"],
            "wrong": lambda run: run.problems.append("Hits disagree."),
            "sound": lambda run: run.report.add("The last figure."),
        }
        monkeypatch.setattr(gpu, "JOBS", jobs)
        (tmp_path / "config.json").touch()
        words = ["--model", str(tmp_path), "--output", str(tmp_path)]
        assert gpu.main(words) == 1
        assert capsys.readouterr().err == "Error: these jobs failed: refused, buggy, wrong.\n"
        assert gpu.main([*words, "sound"]) == 0
        text = (tmp_path / "report.md").read_text()
        assert (text.count("**Failed**"), text.count("**Passed**")) == (3, 2)
        for said in ("before the failure", "did not start", "KeyError", "Hits disagree", "torch"):
            assert said in text

    def test_a_job_whose_requests_miss_fails_and_its_ratio_says_so(self, setup, report, tmp_path):
        run = Run("registered", setup, report, tmp_path, tmp_path / "log")
        with made_up_server(cached=0) as server:
            run.time_against_target(server)
        assert run.problems == [f"No request of {WHOLE} tokens hit."]
        assert "| registered (failed) | H100 | some/model | Python | 0 |" in report.ending()

    @pytest.mark.parametrize(
        ("words", "said"),
        [
            (["fast"], "'fast' is not a job"),
            (["--seconds", "nan"], "--seconds must be a number above 0"),
            (["--banking77", "nowhere"], "Cannot read Banking77 from nowhere"),
            (["--", "--host", "127.0.0.1"], "Leave out --host"),
            (["--model", "."], "has no config.json"),
            (["--output", "/dev/null/folder"], "Not a directory"),
        ],
    )
    def test_bad_input_gets_one_clear_error(self, words, said, capsys, monkeypatch, tmp_path):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(SystemExit) as ended:
            sys.exit(gpu.main(words))
        assert ended.value.code
        assert said in capsys.readouterr().err


@contextmanager
def made_up_server(cached=455, status=200, before_reply=lambda: None):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.reply(200, {"data": [{"id": "model"}]})

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            before_reply()
            self.reply(status, {"usage": {"prompt_tokens_details": {"cached_tokens": cached}}})

        def reply(self, code, body):
            self.send_response(code)
            self.send_header("content-length", len(data := json.dumps(body).encode()))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *words):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            with closing(Server(http.server_port)) as server:
                yield server
        finally:
            http.shutdown()


class TestLoad:
    def test_requests_that_outlast_a_whole_round_are_still_timed(self):
        with made_up_server(before_reply=lambda: time.sleep(0.05)) as server:
            timing = time_loads(server, {"slow": dict}, Pace(2, 0.001, 2))
        assert [each["slow"].cached for each in timing.rounds] == [455, 455]

    def test_a_refusal_is_not_counted_as_a_reply(self):
        with made_up_server(status=400) as server, pytest.raises(PrefixStoreError, match="refused"):
            server.load(dict, 2, 0.01)


class TestProcesses:
    def test_a_child_finds_the_environments_own_programs(self, monkeypatch, tmp_path):
        monkeypatch.setenv("PATH", os.defpath)
        found = output_of(["sh", "-c", "command -v ninja"], {}, tmp_path / "log")
        assert found == shutil.which("ninja", path=Path(sys.executable).parent)

    def test_a_server_that_dies_is_reported_with_its_cause(self, tmp_path):
        line = [sys.executable, "-c", "raise MemoryError('the cache does not fit')"]
        with (
            pytest.raises(PrefixStoreError, match=r"did not start.*the cache does not fit"),
            running(line, {}, tmp_path / "log"),
        ):
            pass

    @pytest.mark.slow
    def test_a_killed_benchmark_leaves_no_server(self, tmp_path):
        code = """if True:
            import pathlib, sys
            from gpu_processes import child
            server = ["sh", "-c", "trap '' TERM; sleep 300 & echo $$ $!; wait"]
            with child(server, {}, pathlib.Path("log"), sys.stdout) as process:
                print("guarded", flush=True)
                process.wait()
        """
        line, env = [sys.executable, "-c", code], {"PYTHONPATH": str(SCRIPTS / "benchmarks")}
        with subprocess.Popen(line, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as benchmark:
            pids, _ = sorted([benchmark.stdout.readline(), benchmark.stdout.readline()])
            family = [psutil.Process(int(pid)) for pid in pids.split()]
            benchmark.send_signal(signal.SIGKILL)
        for _ in range(600):
            if not (left := [*filter(is_alive, family)]):
                break
            time.sleep(0.1)
        for process in left:
            process.kill()
        assert (len(family), left) == (2, [])


class TestChoiceOfModel:
    def hub(self, monkeypatch, download):
        monkeypatch.setattr("huggingface_hub.snapshot_download", download)

    def failing(self, monkeypatch, error):
        def download(name):
            raise error

        self.hub(monkeypatch, download)

    def test_real_weights_win_over_seeded_ones_from_an_earlier_call(self, monkeypatch, tmp_path):
        (tmp_path / "model.safetensors").touch()
        self.hub(monkeypatch, lambda name: tmp_path)
        chosen = shapes.real_or_seeded("4B", tmp_path)
        assert (chosen.name, chosen.is_seeded) == ("Qwen/Qwen3.5-4B", False)

    def test_a_hub_out_of_reach_gives_seeded_weights(self, monkeypatch, tmp_path):
        self.failing(monkeypatch, httpx.ConnectError("no route"))
        chosen = shapes.real_or_seeded("4B", tmp_path)
        assert (chosen.name, chosen.is_seeded) == (str(tmp_path), True)

    def test_a_full_disk_is_not_taken_for_a_missing_hub(self, monkeypatch, tmp_path):
        self.failing(monkeypatch, OSError(28, "No space left on device"))
        with pytest.raises(OSError, match="No space"):
            shapes.real_or_seeded("4B", tmp_path)
