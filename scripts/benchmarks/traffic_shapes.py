"""Made-up traffic in shapes that are hard on a prefix cache. Each yields requests without end."""

import itertools
import random
from collections.abc import Iterator
from functools import cache

from traces import FIRST_IMAGE, Line


def _text(rng: random.Random, shortest: int, longest: int = 0) -> list[int]:
    return rng.choices(range(100, 49_000), k=rng.randint(shortest, max(shortest, longest)))


@cache
def _fixed(name: str, length: int) -> list[int]:
    return _text(random.Random(name), length)


def _image(rng: random.Random, shortest: int, longest: int = 0) -> list[int]:
    return [FIRST_IMAGE + rng.getrandbits(30)] * rng.randint(shortest, max(shortest, longest))


def _by_popularity(rng: random.Random, count: int, exponent: float = 1) -> Iterator[int]:
    weights = list(itertools.accumulate(rank**-exponent for rank in range(1, count + 1)))
    while True:
        yield from rng.choices(range(count), cum_weights=weights)


def few_shot(rng: random.Random) -> Iterator[Line]:
    """Six retrieved examples, in varying order."""
    picks = _by_popularity(rng, 100)
    while True:
        examples = (_fixed(f"example {n}", 60 + n % 40) for n in itertools.islice(picks, 6))
        yield Line([*_fixed("system", 200), *itertools.chain(*examples), *_text(rng, 25)])


def rag(rng: random.Random) -> Iterator[Line]:
    """Five retrieved passages."""
    picks = _by_popularity(rng, 2000)
    while True:
        passages = (_fixed(f"passage {n}", 300 + n % 200) for n in itertools.islice(picks, 5))
        yield Line([*_fixed("system", 150), *itertools.chain(*passages), *_text(rng, 25)])


def judge(rng: random.Random) -> Iterator[Line]:
    """Every ordered pair of four answers."""
    while True:
        question = _fixed("rubric", 400) + _text(rng, 200)
        answers = [_text(rng, 200, 700) for _ in range(4)]
        for first, second in itertools.permutations(answers, 2):
            yield Line(question + first + second + _fixed("verdict", 20))


def tenants(rng: random.Random) -> Iterator[Line]:
    """5,000 salts, each with a prompt of its own."""
    for tenant in _by_popularity(rng, 5000, 0.8):
        salt = f"tenant {tenant}"
        yield Line(_fixed(salt, 200 + tenant * 37 % 1200) + _text(rng, 25), salt=salt)


def rerank(rng: random.Random) -> Iterator[Line]:
    """A short instruction, then each query with eight documents."""
    while True:
        query = _fixed("instruction", 64) + _text(rng, 15, 50)
        yield from (Line(query + _text(rng, 20, 120)) for _ in range(8))


def pairs(rng: random.Random) -> Iterator[Line]:
    """Two questions at once on each new document, behind a short system prompt."""
    while True:
        document = _fixed("system", 60) + _text(rng, 1500, 5000)
        yield from (Line(document + _text(rng, 20)) for _ in range(2))


def choices(rng: random.Random) -> Iterator[Line]:
    """What the engine sees of a long request with n=4."""
    while True:
        yield from [Line(_fixed("system", 300) + _text(rng, 3000, 6000))] * 4


def photos(rng: random.Random) -> Iterator[Line]:
    """Eight questions on each photo, one after another."""
    for number in itertools.count():
        start = _fixed("system", 100) + _image(rng, 256, 1024)
        yield from (Line(start + _text(rng, 10, 90), number) for _ in range(8))


def scans(rng: random.Random) -> Iterator[Line]:
    """Six questions on each scanned page, one after another."""
    for number in itertools.count():
        start = _fixed("system", 100) + _image(rng, 900, 2500)
        yield from (Line(start + _text(rng, 10, 90), number) for _ in range(6))


def products(rng: random.Random) -> Iterator[Line]:
    """One product's text and picture against those of nine others, at once."""
    while True:
        start = _fixed("system", 100) + _text(rng, 120) + _image(rng, 400) + _text(rng, 4)
        others = (_text(rng, 110) + _image(rng, 400) + _text(rng, 16) for _ in range(9))
        yield from (Line(start + other) for other in others)


def new_photos(rng: random.Random) -> Iterator[Line]:
    """A photo that no other request has, and a fixed question after it."""
    while True:
        yield Line(_fixed("system", 100) + _image(rng, 400) + _fixed("question", 30))


_OF_TEXT = (few_shot, rag, judge, tenants, rerank, pairs, choices)
SHAPES = {each.__name__: each for each in (*_OF_TEXT, photos, scans, products, new_photos)}


def shape(name: str, count: int = 600) -> Iterator[Line]:
    return itertools.islice(SHAPES[name](random.Random(1)), count)
