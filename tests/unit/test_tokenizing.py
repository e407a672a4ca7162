"""Reused tokens equal the plain tokenizer's, on real tokenizers of several kinds."""

import random

import pytest

from cases import SHOP
from prefixstore.prompts import segments

pytestmark = pytest.mark.slow
TOKENIZERS = {
    "byte-level BPE": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "BPE with a mask that strips": "FacebookAI/roberta-base",
    "unigram": "FacebookAI/xlm-roberta-base",
    "unigram with many markers": "google-t5/t5-small",
    "WordPiece that lower-cases": "google-bert/bert-base-uncased",
}
ODD = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u00a0",
    "\u0301",
    "\u200d",
    "\ufeff",
    "\0",
    "\x85",
    "\u2581",
]
ODD += [
    "e",
    "\u00c9",
    "\ufb01",
    "\u4e2d",
    "\U0001f469\u200d\U0001f52c",
    "\u0130",
    "<",
    "|>",
    "'s",
    "42",
    "##",
]


def load(name, awkward):
    from transformers import AddedToken, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if awkward:
        kinds = {"<r>": {"rstrip": True}, "<l>": {"lstrip": True}, "<w>": {"single_word": True}}
        kinds |= {"<a>": {}, "<a>e": {}, "><": {}, "@@": {}, "<n>": {"normalized": True}}
        added = [AddedToken(t, **{"normalized": False} | k, special=True) for t, k in kinds.items()]
        tokenizer.add_tokens([*added, AddedToken("e<r", normalized=False), AddedToken("> e")])
    return tokenizer


def texts(tokenizer, rng):
    markers = [each.content for each in tokenizer.added_tokens_decoder.values()]
    markers = markers[:6] + markers[-12:]

    def noise(most):
        return "".join(rng.choice(rng.choice([ODD, markers])) for _ in range(rng.randrange(most)))

    fixed = [
        noise(4) + SHOP[: rng.randrange(20, 200)] + noise(4) + rng.choice(markers)
        for _ in range(40)
    ]
    for _ in range(1500):
        yield "".join(
            noise(3) * (rng.random() < 0.5) + each for each in rng.sample(fixed, 3)
        ) + noise(9)


def differences(tokenizer):
    from prefixstore.compat.tokenizing import Reuse

    reuse, rng, reused, wrong = Reuse(tokenizer), random.Random(0), 0, []
    for text in texts(tokenizer, rng):
        limit = rng.choice([None, 60, 4096])
        options = {
            "add_special_tokens": rng.random() < 0.5,
            "truncation": bool(limit),
            "max_length": limit,
        }
        if (ids := reuse.tokens(text, "", options)) is not None:
            reused += 1
            wrong += [text] * (ids != tokenizer(text, **options)["input_ids"])
    assert reused > 300
    return wrong


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(segments, "MIN_CHARACTERS", 20)


@pytest.mark.parametrize("awkward", [False, True])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_ids_are_the_same(kind, awkward):
    assert differences(load(TOKENIZERS[kind], awkward)) == []


def test_they_would_not_be_if_any_added_token_were_a_place_to_cut(monkeypatch):
    real = segments.Segments.__init__

    def careless(self, markers, added, encode):
        real(self, markers, added, encode)
        self._markers = dict(markers)
        self._pattern = segments.re.compile("|".join(map(segments.re.escape, sorted(markers))))

    monkeypatch.setattr(segments.Segments, "__init__", careless)
    assert differences(load(TOKENIZERS["byte-level BPE"], awkward=True))


def test_tenants_share_nothing_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(segments, "MAX_CHARACTERS", 1000)
    cache = segments.Segments({"|": ord("|")}, ["|"], lambda text: list(text.encode()))
    assert [bool(cache.tokens("x" * 50 + "|y", salt)) for salt in "aaba"] == [
        False,
        True,
        False,
        True,
    ]
    for number in range(400):
        cache.tokens(f"{number // 2:50}|", "")
    assert sum(len(piece) for _, piece in cache._known) <= 1000
