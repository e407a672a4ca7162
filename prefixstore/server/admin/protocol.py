"""The admin routes' names, limits and bodies, which the server and the commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from prefixstore.common.errors import PrefixStoreError
from prefixstore.prompts.prompt import Prompt, check_name, make_prompt
from prefixstore.prompts.requests import MAX_INPUTS
from prefixstore.prompts.text import parse_json

PREFIX = "/prefixstore/v1"
MAX_BODY_BYTES = 32 * 2**20
MAX_PROMPTS = 10_000
MAX_QUEUE = 8
# Python parses JSON without letting other threads run, and those may be serving inference.
MAX_BRACKETS_IN_BODY = 500_000
MAX_VALUES_IN_REQUEST = 1_000_000


@dataclass(frozen=True)
class AdminPort:
    host: str
    port: int
    inference_keys: Sequence[str] = ()
    certificate: str | None = None
    private_key: str | None = None


def parse_request(data: bytes, where: str) -> Any:
    """One request body, from inside an admin request."""
    if sum(map(data.count, b"[{,")) > MAX_VALUES_IN_REQUEST:
        raise PrefixStoreError(
            f"{where} has over the limit of {MAX_VALUES_IN_REQUEST:,} commas and brackets. "
            "Shorten it."
        )
    try:
        return parse_json(data.decode(), where)
    except UnicodeError:
        raise PrefixStoreError(f"{where} is not UTF-8 text. Send it as that.") from None


class Sent(msgspec.Struct, forbid_unknown_fields=True):
    """A prompt. `request` is what its .json file would hold."""

    name: str
    request: msgspec.Raw
    pin: bool = False
    common: bool = False
    adapter: str = ""

    @classmethod
    def of(cls, prompt: Prompt) -> "Sent":
        return cls(prompt.name, msgspec.Raw(prompt.body), prompt.pin, prompt.common, prompt.adapter)

    def checked(self) -> Prompt:
        flags = {"pin": self.pin, "common": self.common, "adapter": self.adapter}
        where = f"The prompt {check_name(self.name)!r}"
        return make_prompt(self.name, parse_request(bytes(self.request), where), where, **flags)


class Registration(msgspec.Struct, forbid_unknown_fields=True):
    prompts: Annotated[list[Sent], msgspec.Meta(max_length=MAX_PROMPTS)]
    force: bool = False
    prune: bool = False
    dry_run: bool = False
    build: bool = True


class Removal(msgspec.Struct, forbid_unknown_fields=True):
    names: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_PROMPTS)]


class KeepAll(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    name: str | None = None
    common: bool = False


class Keep(KeepAll):
    ids: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_PROMPTS)]


class Verification(msgspec.Struct, forbid_unknown_fields=True):
    requests: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_INPUTS)] = []
    deep: bool = False
    tolerance: Annotated[float, msgspec.Meta(ge=0)] = 0.5


class Line(msgspec.Struct, omit_defaults=True):
    """A line of a long job's answer. The last has `result` or `error`. An empty one is a pulse."""

    note: str = ""
    stage: str = ""
    done: int = 0
    total: int = 0
    result: Any = None
    error: str = ""
