"""LMCache beside stock vLLM and prefixstore, in one run, with its usage tracking off.

    python scripts/benchmarks/peer.py MODEL [VLLM_ARGS]

LMCache is in no lane. Install it into a folder, and put that folder on PYTHONPATH.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from serving import CONCURRENCY, Jobs, burst, register, tokens

from prefixstore.client.frontends.live_engine import find_engine
from prefixstore.server.launch.process import private_server
from prefixstore.store.store import Store


def main(model: str, vllm_args: list[str], stack: ExitStack) -> None:
    os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1")
    jobs = Jobs(model, Store(Path("unused")), vllm_args, stack)
    store, ours = jobs.scratch
    block = find_engine(store.folder, ours).facts.fingerprint.block_size
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        port, http_port = one.getsockname()[1], other.getsockname()[1]
    words = f"""server --host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port}
        --chunk-size {block} --l1-size-gb 1 --eviction-policy LRU --disable-observability
        --supported-transfer-mode auto --separate-object-groups""".split()
    cache = subprocess.Popen([sys.executable, "-m", "lmcache.cli.main", *words], stdout=sys.stderr)
    stack.callback(cache.wait)
    stack.callback(cache.terminate)
    config = {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
        },
    }
    peer_args = [
        *vllm_args,
        "--disable-uvicorn-access-log",
        "--kv-transfer-config",
        json.dumps(config),
    ]
    peer = stack.enter_context(private_server(["serve"], model, peer_args))
    for length in (455, 955):
        prefix = tokens(length, length)
        register(store, ours, {"p": prefix})

        def make(prefix: list[int] = prefix) -> list[list[int]]:
            return [prefix + tokens(24) for _ in range(CONCURRENCY // 2)]

        for name, server in (("LMCache", peer), ("prefixstore", ours)):
            burst(server, make()[:1])
            jobs.compare(f"{name} at {length} + 24", server, make, 3)


if __name__ == "__main__":
    with ExitStack() as servers:
        main(sys.argv[1], sys.argv[2:], servers)
