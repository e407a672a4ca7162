"""kill -9 at any moment leaves the old or the new contents, whole, and readers never see less."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from prefixstore.store.bundles.push import push
from prefixstore.store.repair import find_damage
from prefixstore.store.store import Store
from stores import engine, put, texts

pytestmark = pytest.mark.slow
ENGINE = engine(size=1_200_000, ranks=2)
START = """
import sys; sys.path[:0] = sys.argv[3:]
import itertools, pathlib
from prefixstore.store.garbage import collect, collect_if_due
from prefixstore.store.bundles.pull import pull
from prefixstore.store.store import Store
from stores import engine, put, texts
store, bundle = Store(pathlib.Path(sys.argv[1])), sys.argv[2]
ENGINE = engine(size=1_200_000, ranks=2)
print(flush=True)
for n in itertools.count():
"""
KEPT = {"kept": "kept"}
V1, V2 = KEPT | {"a": "a1", "b": "b1"}, KEPT | {"a": "a2", "c": "c2"}
# operation: (the loop's body, every whole state that it passes through)
LOOPS = {
    "register": (
        "put(store, 'a', f'a{n % 2 + 1}', ENGINE); collect_if_due(store)",
        [V1, V1 | {"a": "a2"}],
    ),
    "remove": (
        "put(store, 'a', 'a1', ENGINE); put(store, 'b', 'b1', ENGINE); store.remove('ab')",
        [V1, KEPT, KEPT | {"a": "a1"}],
    ),
    "gc": ("collect(store)", [V1]),
    "pull": ("pull(store, bundle, n % 2 + 1, prune=True)", [V1, V2]),
}


def start(store, bundle, body):
    words = [sys.executable, "-c", f"{START}    {body}", store.path, bundle, *sys.path]
    child = subprocess.Popen(words, stdout=subprocess.PIPE)
    child.stdout.readline()
    return child


@pytest.mark.parametrize("operation", LOOPS)
def test_thirteen_kills_of_each_operation_lose_nothing(store, tmp_path, operation):
    bundle = tmp_path / "bundle"
    for number, version in enumerate((V1, V2, V1)):
        target = store if number == 2 else Store(tmp_path / str(number))
        for name, text in version.items():
            put(target, name, text, ENGINE)
        push(target, str(bundle), prune=True)
    body, whole = LOOPS[operation]
    readers = [start(store, bundle, f"assert texts(store) in {whole!r}") for _ in range(2)]
    rng = random.Random(operation)
    try:
        for _ in range(13):
            writer = start(store, bundle, body)
            time.sleep(rng.uniform(0, 0.4))
            os.kill(writer.pid, signal.SIGKILL)
            assert writer.wait() == -signal.SIGKILL
            fresh = Store(store.path)
            assert texts(fresh) in whole
            assert not find_damage(fresh, deep=True).problems
        assert [reader.poll() for reader in readers] == [None, None]
    finally:
        for reader in readers:
            reader.kill()
            reader.wait()
