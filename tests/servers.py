"""Real servers on loopback."""

import http.client
import os
import signal
import ssl
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from cases import CASES
from engines import Answer
from miniatures import miniature
from prefixstore.prompts.prompt import make_prompt
from s3 import free_ports

VLLM_ARGS = [
    *("--enforce-eager", "--max-model-len", "2048", "--max-num-batched-tokens", "2048"),
    *("--kv-cache-memory-bytes", str(2**27), "--gpu-memory-utilization", "0.05"),
]
CLI = [sys.executable, "-m", "prefixstore_cli"]
SERVE = [*CLI, "serve"]
VLLM_SERVE = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]


class Server:
    def __init__(self, words, log, env=None, api_key=None, cwd=None, port=None, tls=None):
        """With a `port`, the words set the address and the key themselves."""
        line = [*map(str, words)]
        if port is None:
            (port,) = free_ports(1)
            line += ["--host", "127.0.0.1", "--port", str(port)]
            line += ["--api-key", api_key] if api_key else []
        self._tls = tls
        self.url, self._log = f"http{'s' * bool(tls)}://127.0.0.1:{port}", log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                line, stdout=output, stderr=output, env=os.environ | (env or {}), cwd=cwd
            )
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=300, trust_env=False, verify=tls or True
        )

    def __enter__(self):
        try:
            self.wait_until_healthy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            for straggler in self.stop(signal.SIGTERM):
                straggler.kill()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_until_healthy(self):
        self.wait_for(self._healthy)

    def wait_for(self, condition):
        while not condition():
            assert self.process.poll() is None, self.log[-6000:]
            time.sleep(0.2)

    def stop(self, number):
        """Signal the server alone, and return the processes that it left behind."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        self.process.send_signal(number)
        self.process.wait(120)
        _, alive = psutil.wait_procs(family, timeout=3)
        return list(filter(is_alive, alive))

    def post(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.is_success, response.text
        return response.json()

    def ask(self, prompt, **extra):
        options = {"max_tokens": 3, "temperature": 0, "logprobs": 10, "ignore_eos": True}
        options |= {"return_tokens_as_token_ids": True}
        response = self.post("/v1/completions", prompt=prompt, **options | extra)
        found = response["choices"][0]["logprobs"]

        def number(token):
            return int(token.removeprefix("token_id:"))

        steps = [{number(token): p for token, p in step.items()} for step in found["top_logprobs"]]
        return Answer(cached(response), [*map(number, found["tokens"])], steps)

    def chat(self, system, user, **extra):
        options = {"max_tokens": 1, "temperature": 0} | extra
        return self.post("/v1/chat/completions", messages=conversation(system, user), **options)

    def metric(self, name, label):
        return metric(self.http, name, label)

    def answers_unread(self, route, length, key):
        """The status of a request whose body is announced, and never sent."""
        connection = http.client.HTTPSConnection(self.url.partition("//")[2], context=self._tls)
        headers = {"Content-Length": str(length), "Authorization": f"Bearer {key}"}
        connection.request("POST", route, headers=headers)
        with closing(connection):
            return connection.getresponse().status

    def _healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success


class AdminPort:
    def __init__(self):
        (port,) = free_ports(1)
        self.flag, self.url = ["--admin-port", str(port)], f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def readiness(self):
        """The status of /ready, or None while nothing listens."""
        with suppress(httpx.TransportError):
            return self.http.get("/ready").status_code

    def is_ready(self):
        return self.readiness() == 200

    def metric(self, name, label):
        return metric(self.http, name, label)


@contextmanager
def attached(url, store, log):
    """Runs `attach`, and gives its admin port."""
    admin = AdminPort()
    words = ["attach", "--url", url, "--store", str(store.path), *admin.flag]
    with log.open("wb") as output:
        process = subprocess.Popen([*CLI, *words], stdout=output, stderr=output)
    try:
        yield admin
    finally:
        process.terminate()
    assert process.wait(60) == 0, log.read_text()
    assert "Traceback" not in log.read_text()


def metric(client, name, label):
    found = Counter()
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            if sample.name == name:
                found[sample.labels.get(label)] += sample.value
    return +found


def add_without_state(store, name, prefix):
    with store.write() as txn:
        txn.put_prompt(make_prompt(name, {"prompt_token_ids": prefix}, "test"))


def save_config(folder, model, more=""):
    """A --config file, and its port."""
    (port,) = free_ports(1)
    text = (CASES / "config" / "server.yaml").read_text().replace("8123", str(port))
    (folder / "server.yaml").write_text(text.replace("MODEL", str(miniature(model))) + more)
    return folder / "server.yaml", port


def certificates(folder):
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1"]
    signed += ["-addext", "basicConstraints=CA:FALSE"]
    for name, more in (("ca", ["-addext", "keyUsage=keyCertSign"]), ("server", signed)):
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *files, *more], cwd=folder, check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "ca.pem")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def engine_has_begun(process):
    """Whether vLLM's API server, which `process` started, has started processes of its own."""
    return any(child.children() for child in psutil.Process(process.pid).children())


def conversation(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]
