"""What learning saves and costs.

    python scripts/benchmarks/learning.py MODEL BANKING77_FOLDER [-- VLLM_ARGS]

It starts a server that learns, and one that does not.
"""

import csv
import json
import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from serving import RNG, burst, metric, race, register, spread, tokens

from prefixstore.bench.load import send
from prefixstore.client.frontends.client import Client
from prefixstore.client.frontends.live_engine import find_engine
from prefixstore.client.learned_prefixes import list_learned
from prefixstore.common.options import ConnectorOptions
from prefixstore.prompts.starts import shared_start
from prefixstore.protocol.channel import sockets_on
from prefixstore.protocol.orders import footprint
from prefixstore.server.launch.process import private_server
from prefixstore.server.launch.target import connector_arguments
from prefixstore.server.launch.vllm_flags import BUILD_BEFORE_SERVING
from prefixstore.store.pages import shard_bytes
from prefixstore.store.store import Store

ZIPF_PROMPTS, ZIPF_ROOM, ZIPF_REQUESTS, ZIPF_TOKENS = 200, 40, 4000, 48


def one(server: Client, prompt: list[int]) -> float:
    return burst(server, [prompt]).cached_tokens


def pauses(server: Client) -> float:
    return sum(metric(server, "learn_builds_total").values())


def banking(folder: Path, learning: Client, stores: list[Store], plain: Client) -> None:
    intents = ", ".join(json.loads((folder / "categories.json").read_text()))
    system = f"Classify the customer's message. Answer with one of these intents: {intents}"
    with (folder / "test.csv").open(newline="") as file:
        queries = random.Random(0).sample([row["text"] for row in csv.DictReader(file)], 660)
    turns = (
        [{"role": "system", "content": system}, {"role": "user", "content": q}] for q in queries
    )
    requests = [plain.render({"messages": each}) for each in turns]
    prefix = shared_start(requests)
    first = [one(learning, each) for each in requests[:20]]
    print(f"Requests before the first hit: {first.index(next(filter(None, first)))}", flush=True)
    register(stores[1], plain, {"by hand": prefix})
    batches = [requests[at : at + 16] for at in range(20, len(requests), 16)]
    rounds = [race(n, (plain, batch), (learning, batch)) for n, batch in enumerate(batches)]
    saved = sum(ours.cached_tokens for _, ours in rounds) / (len(requests) - 20) / len(prefix)
    states = len(list_learned(sockets_on(stores[0].folder), str))
    print(f"Banking77, {len(prefix)} shared: {saved:.1%} saved after 20 requests; {states} states")
    print(f"Against by hand: {spread([a.seconds / b.seconds for a, b in rounds])}", flush=True)
    prefix = tokens(455)
    cached = send(learning, [prefix + tokens(24) for _ in range(64)], "bench", 64, 1).cached_tokens
    print(f"A burst of 64: the prompt is computed {64 - cached / 455:.1f} times", flush=True)


def useless(learning: Client, plain: Client) -> None:
    histories = [tokens(16) for _ in range(8)]

    def next_turns() -> list[list[int]]:
        grown = (each + tokens(16) if len(each) < 80 else tokens(16) for each in histories)
        histories[:] = grown
        return [[*each, 1, 2] for each in histories]

    def unrelated() -> list[list[int]]:
        return [tokens(48) for _ in range(8)]

    for title, make in (("Nothing shared", unrelated), ("Conversations", next_turns)):
        before, batches = pauses(learning), [make() for _ in range(41)]
        rounds = [race(n, (plain, batch), (learning, batch)) for n, batch in enumerate(batches)]
        share = (pauses(learning) - before) / sum(map(len, batches))
        ratios = [a.seconds / b.seconds for a, b in rounds]
        print(f"{title}: {spread(ratios)} x no learning; {share:.1%} pause", flush=True)


def zipf(server: Client) -> None:
    """Every 200 requests, five pairs of prompts swap their ranks."""
    order, seen, saved = list(range(ZIPF_PROMPTS)), Counter[int](), 0.0
    weights = [1 / rank for rank in range(1, ZIPF_PROMPTS + 1)]
    for _ in range(ZIPF_REQUESTS // 200):
        seen.update(chosen := RNG.choices(order, weights, k=200))
        saved += burst(server, [tokens(ZIPF_TOKENS, n) + tokens(2) for n in chosen]).cached_tokens
        for a, b in (RNG.sample(range(ZIPF_PROMPTS), 2) for _ in range(5)):
            order[a], order[b] = order[b], order[a]
    best = ZIPF_TOKENS * sum(number for _, number in seen.most_common(ZIPF_ROOM))
    print(f"Zipf: {saved / best:.1%} of the best fixed {ZIPF_ROOM}", flush=True)


def serve(model: str, data: Path, vllm_args: list[str]) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stores = [Store(folder / name) for name in ("learning", "plain")]

        def start(store: Store, **options: int) -> Client:
            store.folder.create()
            config = ConnectorOptions(store.path).changed(options)
            words = [*connector_arguments(config, vllm_args), *BUILD_BEFORE_SERVING]
            return stack.enter_context(private_server(["serve"], model, words))

        plain = start(stores[1])
        groups = find_engine(stores[1].folder, plain).facts.fingerprint.groups
        room = ZIPF_ROOM * footprint(shard_bytes(groups, ZIPF_TOKENS))
        learning = start(stores[0], learn=True, learn_budget=room)
        banking(data, learning, stores, plain)
        useless(learning, plain)
        zipf(learning)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), sys.argv[4:])
