"""Questions on one picture under `prefixstore serve --learn`, and the commands that see them."""

import json

import pytest
from openai import OpenAI

from cases import SHOP
from miniatures import miniature
from pictures import as_chat_part, picture
from servers import SERVE, VLLM_ARGS, Server, conversation

pytestmark = pytest.mark.engine
QUESTIONS = [f"{word} it?" for word in sorted({*SHOP.lower().split()}) if word.isalpha()]
# The miniature's own limit is 16 tokens for an image.
LARGE_IMAGES = ("--mm-processor-kwargs", '{"max_pixels": 1048576}')


def about(image, question, system=SHOP[:300]):
    parts = [as_chat_part(image), {"type": "text", "text": question}]
    return {"messages": conversation(system, parts), "max_tokens": 1, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pictures")


@pytest.fixture(scope="module")
def server(folder):
    words = [*SERVE, miniature("qwen3.5-vision"), "--learn", "--store", folder / "store"]
    words += [*VLLM_ARGS, *LARGE_IMAGES, "--limit-mm-per-prompt", '{"video": 0}']
    with Server(words, folder / "log", {"PREFIXSTORE_ADMIN_KEY": "admin"}) as started:
        yield started


@pytest.fixture
def run(cli, folder, server, monkeypatch):
    """A command on the server, which starts each test with nothing registered or learned."""
    monkeypatch.setenv("PREFIXSTORE_STORE", str(folder / "store"))
    monkeypatch.setenv("PREFIXSTORE_ADMIN_KEY", "admin")
    names = [each["name"] for each in cli("list", "--json").json()]
    if names := names + [each["id"] for each in cli("learned", "--json").json()]:
        assert cli("remove", *names).code == 0
    return cli


def computed(server, *bodies):
    """The prompt tokens that each request computed."""
    with OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        model = client.models.list().data[0].id
        usages = [client.chat.completions.create(model=model, **each).usage for each in bodies]
    return [each.prompt_tokens - each.prompt_tokens_details.cached_tokens for each in usages]


def learn(run, server, image, **options):
    computed(server, *(about(image, question, **options) for question in QUESTIONS[:3]))
    (learned,) = run("learned", "--json").json()
    return learned["id"]


@pytest.mark.parametrize("side", [384, 1024], ids=["within a block", "over a block"])
def test_from_the_third_question_little_more_than_the_question_is_computed(run, server, side):
    first, _, *later = computed(server, *(about(picture(1, side, side), q) for q in QUESTIONS[:6]))
    assert (first > (side // 32) ** 2, max(later) < 15) == (True, True)
    assert computed(server, about(picture(2, side, side), QUESTIONS[0])) == [first]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_marker_stands_for_the_image_and_only_text_is_kept(run, server, is_remote):
    where = ("--url", server.url) if is_remote else ()
    name = learn(run, server, picture(3, 256, 256))
    assert "[image, 64 tokens]" in run("learned", *where).out
    shown = run("show", name, *where).out
    assert ("<|vision_start|>[image, 64 tokens]" in shown, "image_pad" in shown) == (True, False)

    kept = run("keep", name, *where)
    assert (kept.code, "Images and videos are never stored" in kept.err) == (0, True)
    text = run("show", f"learned-{name}", "--json").json()["text"]
    assert text.endswith("user\n<|vision_start|>")
    assert computed(server, about(picture(4, 256, 256), QUESTIONS[0]))[0] < 64 + 15
    assert "hits after all" in run("explain", json.dumps(about(picture(4), "Why?")), *where).out


def test_a_prefix_with_hardly_any_text_is_not_kept(run, server):
    name = learn(run, server, picture(5, 256, 256), system="Hi")
    assert run("keep", name).refused("before its image", "only text is stored")
    assert "Nothing was kept" in run("keep", "--all").err


@pytest.mark.parametrize("side", [256, 1024], ids=["within a block", "over a block"])
def test_verify_checks_it_only_with_requests(run, server, side, tmp_path):
    name = learn(run, server, image := picture(6, side, side))
    alone = run("verify", "--answers")
    assert (alone.code, name in alone.out, "not checked" in alone.out) == (1, True, True)
    log = tmp_path / "requests.jsonl"
    log.write_text("".join(json.dumps(about(image, each)) + "\n" for each in QUESTIONS[:12]))
    report = run("verify", "--answers", "--requests", log, "--json").json()
    assert (report["requests"]["hits"], report["answers"][0]["checked"]) == (12, False)


def test_verify_checks_a_prefix_that_ends_where_new_images_begin(run, server):
    computed(server, *(about(picture(seed), "Why?") for seed in range(10, 13)))
    (row,) = run("verify", "--answers", "--json").json()["answers"]
    assert (row["ok"], row["cached_tokens"] % 16 != 0) == (True, True)


def test_explain_says_that_it_cannot_see_past_the_image(run, server):
    learn(run, server, image := picture(7, 256, 256))
    assert "`explain` fetches none" in run("explain", json.dumps(about(image, "Why?"))).out
    text = {"messages": conversation(SHOP[:300], "Why?")}
    assert "fetches" not in run("explain", json.dumps(text)).out
