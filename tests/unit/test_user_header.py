"""Which tokens of a chat template mark the start of a user's turn."""

import pytest

from prefixstore.prompts.user_header import user_header

# Each character is a token, and those in this string are special.
SPECIAL = "<>[]"


def header(turn, opening=""):
    def render(messages):
        return [*map(ord, opening + "".join(turn(**each) for each in messages) + "<assistant\n")]

    return "".join(map(chr, user_header(render, {*map(ord, SPECIAL)})))


@pytest.mark.parametrize(
    ("opening", "expected"), [("", "<user\n"), ("<system\nBe kind.>\n", ">\n<user\n")]
)
def test_the_header_is_what_comes_before_every_users_words(opening, expected):
    assert header(lambda role, content: f"<{role}\n{content}>\n", opening) == expected


@pytest.mark.parametrize(
    "turn",
    [
        lambda role, content: f"{role}: {content}\n",
        lambda role, content: f"<{content}>",
        lambda role, content: f"{content}>",
    ],
    ids=["plain text", "the same for the assistant", "nothing"],
)
def test_tokens_that_could_stand_inside_a_text_are_no_header(turn):
    assert header(turn) == ""
