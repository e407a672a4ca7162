"""What `verify`, `keep --all` and `status` decide, with no engine."""

import threading

import pytest
from jinja2 import Template, UndefinedError

from cases import CASES, SHOP, chat, turn
from miniatures import TEMPLATE, miniature
from prefixstore.client.diagnose.verify_requests import problem_with
from prefixstore.common.errors import RefusedError
from prefixstore.common.model_files import load_tokenizer
from prefixstore.prompts.user_turns import UserTurns
from prefixstore.server.keeper.keeper import Keeper
from prefixstore.server.keeper.roster import Roster
from scripted import Scripted, prompt, register

SECRET = "Zanzibar is where I, Ada Lovelace, keep account 4411. " * 3
EACH = "{% for m in messages %}"
TEMPLATES = {
    "chatml": TEMPLATE,
    "headers": EACH + "<|im_start|>{{ m.role }}<|im_end|>\n\n{{ m.content }}</s>{% endfor %}",
    "an option before the user": "<|im_start|>Effort: {{ effort or 'low' }}.<|im_end|>" + TEMPLATE,
    "system in the user's turn": "[INST] " + EACH + "{{ m.content }}\n\n{% endfor %}[/INST]",
    "guard": (CASES / "checkers" / "guard.jinja").read_text(),
    "a label in Chinese": "<|im_start|>审核。"
    + EACH
    + "【{{ m.role }}待审核内容】{{ m.content }}{% endfor %}",
    "names": EACH + "<|im_start|>{{ m.role }} {{ m.name }}\n{{ m.content }}<|im_end|>{% endfor %}",
    "a default system text": "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}" + TEMPLATE,
    "an option closes the system text": EACH
    + "<|im_start|>{{ m.role }}\n{{ m.content }}"
    + "{{ '\n\n' if m.role == 'system' and not effort else '<|im_end|>\n' }}{% endfor %}",
    "bare": EACH + "{{ m.content }}\n{% endfor %}",
}


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        ((0, 0, 0), "nothing to compare"),
        ((4, 4, 0), "too few"),
        ((4, 0, 0), "too few"),
        ((10, 3, 0), "too few"),
        ((10, 10, 1), "change more answers"),
        ((1000, 40, 10), "change more answers"),
        ((10, 10, 10), "nearly every"),
        ((10, 2, 2), ""),
        ((1000, 510, 490), ""),
    ],
)
def test_only_enough_hits_that_change_no_more_than_rounding_pass(counts, verdict):
    problem = problem_with(*counts)
    assert verdict in problem
    assert bool(problem) == bool(verdict)


def test_verify_fails_with_nothing_to_compare(store, cli):
    store.folder.create()
    assert cli("verify", "--answers", "--store", store.path).refused("nothing to compare")
    assert cli("verify", "--store", store.path).code == 0


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_start_of_any_request_gives_away_a_users_word(name):
    tokenizer, template = load_tokenizer(str(miniature("qwen3.5"))), Template(TEMPLATES[name])

    def render(body):
        if "query" in body:
            raise RefusedError("This model generates.")
        try:
            text = body.get("prompt") or template.render(**body, add_generation_prompt=True)
        except UndefinedError as error:  # which is what raise_exception is here
            raise RefusedError(str(error)) from None
        return tokenizer.encode(text, add_special_tokens=False).ids

    def decode(tokens):
        return tokenizer.decode(tokens, skip_special_tokens=False)

    user_turns, longest = UserTurns(render, decode), 0
    bodies = [chat(SHOP, start + SECRET, effort="high") for start in ("", "\n", " ", ":(")]
    bodies += [chat(SHOP, SECRET), {"messages": [turn("user", SECRET)]}, {"prompt": SHOP + SECRET}]
    named = turn("user", SECRET) | {"name": "Zoe"}
    for turns in ([named], [turn("assistant", SECRET), named], [turn("tool", SECRET), named]):
        bodies += [{"messages": turns}, {"messages": [turn("system", SHOP), *turns]}]
    for tokens in map(render, bodies):
        for length in range(1, len(tokens), 7):
            kept = user_turns.start_before(tokens[:length])
            assert kept == tokens[: len(kept)]
            assert "Z" not in decode(kept)
            longest = max(longest, len(kept))
    hides_system_text = ("bare", "system in the user's turn")
    assert (longest > 100) == (name not in hides_system_text)


def test_status_counts_builds_against_the_saving_and_says_when_nothing_builds(store, cli):
    def status():
        return cli("status", "--json", "--store", store.path).json()

    engine = Scripted(store)
    register(store, [prompt("p", *range(10))], engine)
    assert [engine.cached(range(10)) for _ in range(3)] == [10] * 3
    found = status()
    assert found["saved_by_prefixstore"] == 30 - found["built"] == 20
    assert found["saved_by_prefixstore"] + found["computed"] == found["prompt_tokens"] == 33
    assert found["problems"] == []

    with store.write() as txn:
        txn.put_prompt(prompt("unbuildable", 5000, 1))
    store.await_servers()
    assert "Building is off" in status()["problems"][0]
    Keeper(Roster(store.folder, [engine]), threading.Event()).catch_up()
    assert "why it failed" in status()["problems"][0]
    engine.now += 121
    assert "Building has stalled" in status()["problems"][0]
    assert cli("status", "--minutes", 61, "--store", store.path).refused("60 minutes", code=2)


def test_status_says_why_there_is_no_device_tier(store, cli):
    Scripted(store)
    assert "Give a lower --max-model-len" in " ".join(
        cli("status", "--store", store.path).out.split()
    )
    assert cli("status", "--json", "--store", store.path).json()["device_tier_bytes"] == 0
