"""Reused tokens equal the plain tokenizer's, on real tokenizers of several kinds."""

import random
import tracemalloc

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
ODD = [*" \n\t\u00a0\u0301\u200d\ufeff\0\x85\u2581e\u00c9\ufb01\u4e2d\u0130<", "  ", "\r\n"]
ODD += ["\U0001f469\u200d\U0001f52c", "|>", "'s", "42", "##"]
FLAGS = {"r": "rstrip", "l": "lstrip", "w": "single_word", "n": "normalized", "s": "special"}


def load(name, awkward):
    from transformers import AddedToken, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if awkward:
        # Those in angle brackets can overlap one another, and the others cannot.
        kinds = {f"{a}{c}{z}": {flag: True} for c, flag in FLAGS.items() for a, z in ("<>", "{}")}
        kinds |= {"<s>e": {}, "><": {}, "@@": {}, " {x": {}}
        usual = {"normalized": False, "special": True}
        added = [AddedToken(text, **usual | flags) for text, flags in kinds.items()]
        tokenizer.add_tokens([*added, AddedToken("e<r", normalized=False), AddedToken("> e")])
    return tokenizer


def texts(tokenizer, rng):
    markers = [each.content for each in tokenizer.added_tokens_decoder.values()]
    markers = markers[:6] + markers[-16:] + ["{r}", "{l}", "{s}"] * 8 * ("{s}" in markers)

    def noise(most):
        return "".join(rng.choice(rng.choice([ODD, markers])) for _ in range(rng.randrange(most)))

    fixed = [
        rng.choice(markers)
        + noise(4)
        + SHOP[: rng.randrange(20, 200)]
        + noise(4)
        + rng.choice(markers)
        for _ in range(20)
    ]
    for _ in range(600):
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
    return reused, wrong


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(segments, "MIN_CHARACTERS", 20)


@pytest.mark.parametrize("awkward", [False, True])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_ids_are_the_same(kind, awkward):
    reused, wrong = differences(load(TOKENIZERS[kind], awkward))
    assert wrong == []
    # RoBERTa's own markers are matched after normalising, so its text is tokenised as before.
    assert reused > 100 if awkward or "mask" not in kind else reused == 0


def test_they_would_not_be_if_any_added_token_were_a_place_to_cut(monkeypatch):
    monkeypatch.setattr(segments, "_never_overlapped", lambda markers, added: sorted(markers))
    _, wrong = differences(load(TOKENIZERS["byte-level BPE"], awkward=True))
    assert wrong


def test_tenants_share_nothing():
    cache = segments.Segments(["|"], ["|"], lambda text: list(text.encode()))
    reused = [bool(cache.tokens("x" * 50 + "|y", salt)) for salt in "aaba"]
    assert reused == [False, True, False, True]


@pytest.mark.parametrize("letter", ["a", "\u4e2d", "\U0001f600"])
def test_memory_is_bounded_in_bytes_in_any_script(monkeypatch, letter):
    monkeypatch.setattr(segments, "MAX_BYTES", 500_000)
    cache = segments.Segments(["|"], ["|"], lambda text: [999 + each for each in text.encode()])
    tracemalloc.start()
    for number in range(4000):
        cache.tokens(f"{number // 2}{letter * 100}|", "salt")
    cache._seen_once.clear()
    ours = [
        tracemalloc.Filter(True, each) for each in (__file__, segments.__file__, "*cachetools*")
    ]
    held = sum(each.size for each in tracemalloc.take_snapshot().filter_traces(ours).traces)
    tracemalloc.stop()
    assert 250_000 < held < 520_000


def test_nothing_is_cut_at_a_marker_that_the_tokenizer_takes_for_text():
    from transformers import AutoTokenizer

    name = TOKENIZERS["byte-level BPE"]
    assert differences(AutoTokenizer.from_pretrained(name, split_special_tokens=True)) == (0, [])
