"""Servers on one store take turns to build, so that each state is built once."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefixstore.store.folder import RUN
from prefixstore.store.garbage import collect_if_due
from prefixstore.store.locks import Lock
from prefixstore.store.store import Store

PROMPTS_IN_A_TURN = 32
# A neighbour that takes longer may be stopped. Building beside it only repeats some work.
MAX_WAIT_SECONDS = 30.0


@contextmanager
def turn_to_build(store: Store) -> Iterator[None]:
    """Running servers have seen what was built when this ends."""

    def say_waiting(holder: str) -> None:
        store.progress.note(f"Waiting for {holder} to finish its builds.")

    with store.folder.explained():
        lock = Lock(store.folder.subfolder(RUN))
    with lock:
        lock.take(True, say_waiting, MAX_WAIT_SECONDS)
        yield
    store.await_servers()
    collect_if_due(store)
