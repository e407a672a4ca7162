"""Finding the tokens that a chat template writes just before a user's words."""

from collections.abc import Callable, Collection

from prefixstore.prompts.boundary import PROBES
from prefixstore.prompts.starts import shared_start

Message = dict[str, str]
_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So"}


def user_header(
    render: Callable[[list[Message]], list[int]], special: Collection[int]
) -> list[int]:
    """Empty unless they hold a `special` token and mark users' turns alone. Tokens that also occur
    elsewhere would let a learned state end inside somebody's text."""

    def before_last_turn(earlier: list[Message]) -> list[int]:
        turns = ({"role": "user", "content": probe} for probe in PROBES)
        return shared_start([render([*earlier, turn]) for turn in turns])

    first, later = before_last_turn([]), before_last_turn([_QUESTION, _ANSWER])
    header = shared_start([first[::-1], later[::-1]])[::-1]
    if not any(token in special for token in header):
        return []
    chat = render([_QUESTION, _ANSWER, _QUESTION, _ANSWER, _QUESTION])
    occurrences = sum(chat[at : at + len(header)] == header for at in range(len(chat)))
    return header if occurrences == 3 else []
