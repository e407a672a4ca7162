"""Stores with made-up states, for tests that need no engine."""

import json
import random
import subprocess
import sys
import time
from contextlib import contextmanager

from prefixstore.common.progress import Progress
from prefixstore.prompts.prompt import Prompt
from prefixstore.store.pages import shard_bytes
from prefixstore.store.records import Binding, Fingerprint, Group, digest, pack_tokens, state_id
from synthetic import MadeUp, commit


def engine(name="a", size=3000, ranks=1):
    groups = (Group("attention", 16, 64), Group("recurrent", 0, size))
    return Fingerprint({"weights": name}, groups, ranks, 16)


def made_up(name, text, fingerprint, seed="", **flags):
    """A prompt and its state, which follow from the text, the engine and the seed alone."""
    prompt = Prompt(name, json.dumps({"prompt": text}), **flags)
    tokens = pack_tokens(list(text.encode()))
    size = shard_bytes(fingerprint.groups, len(text.encode()))
    rng = random.Random(text + fingerprint.id + seed)
    shards = [rng.randbytes(size) for _ in range(fingerprint.ranks)]
    states = (state_id(fingerprint.id, "", tokens),)
    binding = Binding(name, prompt.source, fingerprint.id, digest(b""), "", states, False, 1)
    return MadeUp(prompt, binding, fingerprint, {tokens: shards})


def put(store, name, text, fingerprint=None, settings=None, **flags):
    commit(store, [made_up(name, text, fingerprint or engine(), **flags)], settings)


def read_state(store, state, rank, size):
    data = bytearray(size)

    def sink(offset, chunk):
        data[offset : offset + len(chunk)] = chunk

    store.read_shard(state, rank, size, sink)
    return bytes(data)


def contents(store):
    """{name: (text, engines)}, after checking every byte of every state against its recipe."""
    with store.read() as txn:
        found = {}
        for prompt in txn.prompts(txn.names()):
            text, engines = prompt.request()["prompt"], set()
            for binding in txn.bindings(prompt.name):
                fingerprint = txn.fingerprints()[binding.fingerprint]
                (expected,) = made_up(prompt.name, text, fingerprint)[3].values()
                shards = txn.state(binding.states[0]).shards
                assert [b"".join(txn.chunk(r) for r in s.refs()) for s in shards] == expected
                engines.add(fingerprint.fields["weights"])
            found[prompt.name] = (text, engines)
        return found


def texts(store):
    """{name: text}, where every prompt must have a state."""
    found = contents(store)
    assert all(engines for _, engines in found.values())
    return {name: text for name, (text, _) in found.items()}


class Notes(list, Progress):
    note = list.append


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


STOP = """
import os, pathlib, signal, sys
from prefixstore.prompts.prompt import Prompt
from prefixstore.store import changes
from prefixstore.store import store
def stop(*_):
    print(flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
changes.announce = stop
with store.Store(pathlib.Path(sys.argv[1])).write() as txn:
    txn.put_prompt(Prompt("never committed", '{"prompt": "x"}'))
    if sys.argv[2] == "False":
        stop()
"""


@contextmanager
def stopped_writer(store, committing=True):
    """A writer that was stopped, as by Ctrl-Z, in its commit or while it prepared one."""
    words = [sys.executable, "-c", STOP, store.path, str(committing)]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            yield writer
        finally:
            writer.kill()
