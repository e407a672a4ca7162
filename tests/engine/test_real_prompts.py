"""Boundaries of real prompts, confirmed by the cached tokens of real chat requests."""

import json

import pytest
from msgspec.structs import replace

from cases import QUESTION, SHOP, THINKING_FIRST, parts, request, turn
from cases import TOOLS_AFTER as TURNS
from engines import Engine, connector_log, sampling
from miniatures import TEMPLATE
from prefixstore import PrefixStoreError
from prefixstore.store.records import Built

pytestmark = pytest.mark.engine

TEMPLATES = {
    "trims, tools first": TEMPLATE,
    "keeps whitespace, tools after": TURNS,
    "dated, with BOS": "{{ bos_token }}Today Date: {{ strftime_now('%d %b %Y') }}\n" + TURNS,
}
TEXT = "Sort the message.\nAnswer with one label: café, refund or other.\n"
SYSTEM = {"role": "system", "content": TEXT}
SHOTS = [{"role": "user", "content": "Where is it?"}, {"role": "assistant", "content": "other"}]
TOOLS = [{"type": "function", "function": {"name": "label", "parameters": {"type": "object"}}}]
INPUTS = ("Money back", " indented", "\nlow", "42", "¿Qué?", "退款", "'s")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Engine("llama", tmp_path_factory.mktemp("store"), enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture(params=TEMPLATES)
def engine(shared, request):
    shared.clear()
    shared.llm.chat_template = TEMPLATES[request.param]
    return shared


def chat(engine, messages, **options):
    """The cached tokens of a request, and the text that was left to compute."""
    (output,) = engine.llm.chat(messages, sampling(max_tokens=1), use_tqdm=False, **options)
    rest = output.prompt_token_ids[output.num_cached_tokens :]
    return output.num_cached_tokens, engine.llm.get_tokenizer().decode(rest)


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [SYSTEM]},
        {"messages": [SYSTEM, *SHOTS]},
        {"messages": [SYSTEM], "tools": TOOLS},
        {"messages": [SYSTEM], "chat_template_kwargs": {"thinking": True}},
    ],
    ids=["system", "few-shot", "tools", "options"],
)
def test_everything_before_the_user_turn_is_cached(engine, body):
    (result,) = engine.api.register(engine.llm, body, name="p")
    options = {key: value for key, value in body.items() if key != "messages"}
    for text in INPUTS:
        cached, rest = chat(engine, [*body["messages"], user(text)], **options)
        assert cached == result.prompt.tokens
        assert rest.lstrip().startswith(text.lstrip())


def test_the_marker_inside_a_user_message(engine):
    body = {"messages": [SYSTEM, user("The message follows. Message: {{input}} Label?")]}
    (result,) = engine.api.register(engine.llm, body, name="p")
    for text in INPUTS:
        cached, rest = chat(engine, [SYSTEM, user(f"The message follows. Message: {text} Label?")])
        assert cached == result.prompt.tokens
        assert rest.lstrip().startswith(text.lstrip())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_way_of_sending_a_files_text_hits_in_full(engine, tmp_path, encoding):
    saved = TEXT.replace("\n", "\r\n")
    (tmp_path / "mon café.txt").write_bytes(saved.encode(encoding))
    (result,) = engine.api.register(engine.llm, tmp_path)
    assert result.prompt.name == "mon café"
    for text in (saved, saved.rstrip(), TEXT, TEXT.rstrip()):
        for content in (text, [{"type": "text", "text": text}]):
            _, rest = chat(engine, [{"role": "system", "content": content}, user("Hello")])
            assert rest.lstrip().startswith("Hello")


def test_a_prompt_hits_whatever_follows_it_for_one_more_state(engine):
    system = turn("system", SHOP)
    (result,) = engine.api.register(engine.llm, {"messages": [system]}, name="p")
    assert len(result.prompt.stops) == 2
    endings = ("\n\nDate: 1 May", " Account 7", ".. and", "\r\n", "'s", "s")
    conversations = [[turn("system", SHOP + ending)] for ending in endings]
    conversations += [[turn("system", parts(SHOP, "More"))], [system, system], [system, SHOTS[1]]]
    for messages in conversations:
        cached, rest = chat(engine, [*messages, user(QUESTION)])
        assert cached > 100
        assert "in this" not in rest.split("<|im_end|>")[0]


@pytest.mark.parametrize("spelling", ["{{ name }}", "{name}", "${NAME}", "{{#if a}}x{{/if}}"])
def test_a_placeholder_hits_up_to_it_and_a_lookalike_in_full(engine, spelling):
    text = SHOP + "\nCustomer: " + spelling + "\nBe kind to them, whatever they may say."
    (result,) = engine.api.register(engine.llm, {"messages": [turn("system", text)]}, name="p")
    assert chat(engine, [turn("system", text), user("Hi")])[0] == result.prompt.tokens
    _, rest = chat(engine, [turn("system", text.replace(spelling, "Ada")), user("Hi")])
    assert rest.removeprefix("Customer").removeprefix(":").startswith(" Ada")


def test_thinking_may_be_switched_where_the_template_writes_it_first(shared):
    shared.llm.chat_template = THINKING_FIRST
    shared.api.register(shared.llm, {"messages": [turn("system", SHOP)]}, name="p")
    for on in (True, False):
        options = {"chat_template_kwargs": {"enable_thinking": on}}
        assert chat(shared, [turn("system", SHOP + " More."), user("Hi")], **options)[0] > 110


def test_prompts_without_stops_gain_them_at_the_next_register(engine):
    engine.api.register(engine.llm, {"messages": [turn("system", SHOP)]}, name="old")
    with engine.store.write() as txn:
        (binding,) = txn.bindings("old")
        bare = replace(binding, states=binding.states[:1], stops=())
        txn.put_built(Built(bare, txn.fingerprints()[bare.fingerprint], ()))
    engine.store.await_servers()
    going_on = request("filled-in")
    assert chat(engine, going_on["messages"])[0] == 0
    assert "More text follows" in engine.api.explain(engine.llm, going_on).fix
    engine.register("another", [7, 8, 9])
    assert chat(engine, going_on["messages"])[0] > 110


def test_the_python_api_reads_every_route(engine):
    (result,) = engine.api.register(engine.llm, {"instructions": SHOP}, name="p")
    for name in ("plain", "anthropic", "responses"):
        assert engine.api.explain(engine.llm, request(name)).tokens_saved == result.prompt.tokens
    assert not engine.api.explain(engine.llm, request("truncated")).hit


def test_only_a_template_that_writes_the_date_is_warned_of(engine):
    (result,) = engine.api.register(engine.llm, {"messages": [SYSTEM]}, name="p")
    dated = "strftime_now" in engine.llm.chat_template
    assert ["today's date" in warning for warning in result.warnings] == [True] * dated


def test_a_raw_prompt_stays_clear_of_token_merges(shared, tmp_path):
    (tmp_path / "raw.txt").write_text("Translate to French.\nEnglish: ")
    (result,) = shared.api.register(shared.llm, tmp_path / "raw.txt", raw=True)
    assert result.prompt.tokens == len(
        shared.llm.get_tokenizer().encode("Translate to French.\nEnglish:")
    )
    for text in INPUTS:
        answer = shared.ask({"prompt": f"Translate to French.\nEnglish: {text}"})
        assert answer.cached == result.prompt.tokens


def test_an_unchanged_prompt_is_not_rebuilt_and_one_bad_file_commits_none(shared, tmp_path):
    shared.clear()
    (tmp_path / "a.txt").write_text(TEXT)
    assert [r.built for r in shared.api.register(shared.llm, tmp_path)] == [True]
    assert [r.built for r in shared.api.register(shared.llm, tmp_path)] == [False]
    before = shared.store.folder.data.read_bytes()
    (tmp_path / "a.txt").write_text("Edited.")
    (tmp_path / "b.json").write_text(json.dumps({"prompt_token_ids": [7] * 2047}))
    with pytest.raises(PrefixStoreError, match=r"'b'.*2,048 tokens.*--max-model-len"):
        shared.api.register(shared.llm, tmp_path)
    assert shared.store.folder.data.read_bytes() == before


def test_apply_and_explain_through_the_python_api(shared, tmp_path):
    shared.llm.chat_template = TURNS
    shared.register("left over", [7, 8, 9])
    (tmp_path / "a.txt").write_text(TEXT)
    manifest = tmp_path / "prefixstore.toml"
    manifest.write_text('model = "m"\nhost_budget = "1GiB"\n[[prompt]]\nfile = "a.txt"\npin = true')
    shared.api.apply(shared.llm, manifest, prune=True)
    (info,) = shared.api.prompts()
    assert (info.name, info.pin) == ("a", True)
    assert shared.api.config()["kv_connector_extra_config"]["host_budget"] == 2**30

    def explain(messages, **fields):
        return shared.api.explain(shared.llm, {"messages": messages} | fields)

    hit = explain([SYSTEM, user("Hi")])
    assert (hit.hit, hit.prompt, hit.tokens_saved) == (
        True,
        "a",
        chat(shared, [SYSTEM, user("Hi")])[0],
    )
    miss = explain([{"role": "system", "content": TEXT.replace("one l", "one  l")}, user("Hi")])
    assert (miss.hit, miss.prompt) == (False, "a")
    assert miss.difference.before.endswith("with one")
    assert miss.difference.got.startswith("  label")
    assert explain([SYSTEM, user("Hi")], cache_salt="x").reason == "salted"
    assert explain([SYSTEM, user("Hi")], prompt_logprobs=0).reason == "prompt_logprobs"
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    assert explain([SYSTEM, user([image])]).hit
    early = {"role": "system", "content": [{"type": "text", "text": "Sort the message."}, image]}
    assert explain([early, user("Hi")]).reason == "media"


@pytest.mark.parametrize(
    ("system", "requests", "warning"),
    [
        ("Something secret.", 120, "none of the last 50"),
        (TEXT.replace("refund or", "refund and"), 60, "(near_miss)"),
    ],
)
def test_traffic_that_keeps_missing_is_warned_of_once_without_its_text(
    shared, system, requests, warning
):
    shared.clear()
    shared.llm.chat_template = TURNS
    shared.api.register(shared.llm, {"messages": [SYSTEM]}, name="p")
    conversation = [{"role": "system", "content": system}, user("secret")]
    with connector_log() as log:
        shared.llm.chat([conversation] * requests, sampling(max_tokens=1), use_tqdm=False)
    assert sum(warning in line for line in log) == 1
    assert not any("secret" in line for line in log)
