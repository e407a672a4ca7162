"""A real S3 server on loopback."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

WEED = shutil.which(
    "weed", path=f"{Path(__file__).parent.parent}/.lanes/s3/bin:{os.environ['PATH']}"
)


def free_ports(number):
    """From below the range that Linux hands out, so that no connection takes one meanwhile."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 32_000), 1000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == number:
            return ports
    raise OSError("Found no free port.")


def credentials(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
    }


@contextmanager
def seaweed(folder):
    """Yields the environment that points a client at the server, and nowhere else."""
    if WEED is None:
        pytest.skip("needs SeaweedFS: run `scripts/setup s3`, or put `weed` on the PATH")
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    words = [WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    words += ["-master.telemetry=false", "-s3.port.iceberg=0", f"-s3.config={folder}/s3.json"]
    words += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
    words += [f"-{name}={port}" for name, port in ports.items()]
    service = Service(credentials(f"http://127.0.0.1:{ports['s3.port']}"))
    service.words, service.folder, service.filer = words, folder, ports["filer.port"]
    try:
        service.start()
        yield service
    finally:
        service.stop()


class Service(dict):
    def start(self):
        with (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(self.words, cwd=self.folder, stdout=log, stderr=log)
        for _ in range(600):
            with suppress(httpx.TransportError):
                httpx.post(f"http://127.0.0.1:{self.filer}/buckets/test/", trust_env=False)
                httpx.get(self["AWS_ENDPOINT_URL"], trust_env=False)
                return
            time.sleep(0.1)
        pytest.fail((self.folder / "log").read_text()[-2000:])

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def stopped(self):
        self.stop()
        yield
        self.start()
