"""Speculative decoding."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engines import FAULT, ROUNDING, Engine, stored, tokens, vllm_is_before
from miniatures import miniature
from prefixstore.common.identity import weights_identities
from prefixstore.store.store import Store
from tails import check_a_pause

pytestmark = pytest.mark.engine
PREFIX = tokens(50, "prefix") * 2
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
MTP = {"method": "mtp", "num_speculative_tokens": 1}
DRAFTS = {
    "eagle": ("llama", "llama-eagle"),
    "eagle3": ("llama-deep", "llama-eagle3"),
    "draft_model": ("llama", "llama-draft"),
}


def drafts(engine):
    return sum(m.value for m in engine.llm.get_metrics() if m.name == "vllm:spec_decode_num_drafts")


def check(model, store, new_tokens, **options):
    request = PREFIX + PREFIX[:7]
    with Engine(model, Path(store), learn=True, **options) as engine:
        engine.register("p", PREFIX)
        # Only the prompt's own tokens, so that the n-gram drafter always has a proposal.
        asked = {"max_tokens": new_tokens, "allowed_token_ids": PREFIX}
        right = engine.assert_exact_hit(request, 100, **asked)
        assert drafts(engine) > 0
        with engine.zeroed("p", "attention"):
            assert engine.ask(request, **asked).distance(right) > FAULT
        if "qwen" in model:  # an attention-only model's own blocks leave nothing to learn
            check_a_pause(engine, 48, FAULT, rest=5)


def test_mtp(tmp_path):
    # With prefix caching on, speculation on a hybrid needs Triton, which the cpu lane lacks.
    check("qwen3.5-small", tmp_path, 6, speculative_config=MTP, enable_prefix_caching=False)


@pytest.mark.latest
def test_mtp_with_prefix_caching(tmp_path):
    from vllm.triton_utils import HAS_TRITON

    if not HAS_TRITON:
        pytest.skip("needs Triton: runs on the latest lane")
    check("qwen3.5-small", tmp_path, 4, speculative_config=MTP)


def with_three_mtp_modules(folder):
    from safetensors.torch import load_file, save_file

    shutil.copytree(miniature("qwen3.5-small"), folder)
    weights = load_file(folder / "model.safetensors")
    first = {name: each for name, each in weights.items() if name.startswith("mtp.layers.0.")}
    for module in ("1", "2"):
        weights |= {name.replace("0", module, 1): each.clone() for name, each in first.items()}
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 3}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.latest
@pytest.mark.skipif(vllm_is_before(35), reason="needs vLLM 0.35 or later")
def test_with_several_mtp_modules_requests_just_past_a_block_are_answered(tmp_path):
    model, drafter = with_three_mtp_modules(tmp_path / "model"), MTP | {"num_speculative_tokens": 3}
    with Engine(model, tmp_path / "store", speculative_config=drafter) as engine:
        assert engine.scheduler.num_prefill_lookahead == 3
        block, text = engine.block, tokens(engine.block + 40, "text")
        engine.register("short", text[: block - 20])
        engine.register("long", tokens(block + 20, "long"))  # so that blocks are shared

        def cached(prompt):
            engine.forget()
            name = engine.submit(prompt, max_tokens=1)
            answers = [engine.step() for _ in range(10)]
            return next(each[name] for each in answers if each).cached

        assert cached(text[: block + 1]) == 0
        assert cached(text[: block + 3]) == block - 20
        assert cached(tokens(block + 2, "unrelated")) == 0


@pytest.mark.parametrize("method", DRAFTS)
def test_a_draft_model_is_part_of_the_fingerprint(method, tmp_path):
    target, draft = DRAFTS[method]
    config = {"method": method, "model": str(miniature(draft)), "num_speculative_tokens": 2}
    check(target, tmp_path, 6, speculative_config=config)
    (weights,) = weights_identities(str(miniature(draft)), None, 2**62)
    assert weights in stored(Store(tmp_path), "p")[2].fields["draft_model"]


@pytest.mark.latest
@pytest.mark.skipif(vllm_is_before(35), reason="needs vLLM 0.35 or later")
@pytest.mark.parametrize("draft", ["dflash", "dflash-window", "dspark"])
def test_parallel_drafters_on_a_hybrid(draft, tmp_path):
    method = draft.partition("-")[0]
    config = {"method": method, "model": str(miniature(draft)), "num_speculative_tokens": 2}
    check("qwen3.5-small", tmp_path, 3, speculative_config=config)
    fingerprint = stored(Store(tmp_path), "p")[2]
    assert fingerprint.fields["draft_model"].startswith(method)
    assert ("window" in {group.kind for group in fingerprint.groups}) == (draft != "dflash")


def apart(call):
    """In a process of its own, because CPU vLLM cannot start another engine after this drafter."""
    start = "import sys; sys.path[:0] = sys.argv[1:]; from test_speculation import *;"
    words = [sys.executable, "-c", start + call, *sys.path]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stderr[-3000:])
    return done.stdout


@pytest.mark.parametrize("model", ["llama", "qwen3.5-small"])
def test_ngram(model, tmp_path):
    # With this drafter, stock CPU vLLM's own output for a hybrid is wrong from the third token on.
    new_tokens = 8 if model == "llama" else 2
    apart(
        f"check({model!r}, {str(tmp_path)!r}, {new_tokens}, speculative_config=NGRAM,"
        f"enable_prefix_caching={model == 'llama'})"
    )


def stock_ngram_distance():
    answers = []
    for drafter in (None, NGRAM):
        options = {"speculative_config": drafter, "enable_prefix_caching": False}
        with Engine("qwen3.5-small", **options) as stock:
            answers.append(stock.ask(PREFIX + PREFIX[:7], max_tokens=8, allowed_token_ids=PREFIX))
    return answers[0].distance(answers[1])


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="if this passes, widen test_ngram")
def test_stock_vllm_is_right_with_ngram_on_a_hybrid():
    output = apart("print(f'<distance {stock_ngram_distance()}>')")
    assert float(re.search(r"<distance (.+)>", output)[1]) < ROUNDING
