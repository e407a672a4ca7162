"""How our own requests ask an engine for more than an answer.

The sender files a ticket over the engine's socket, sends a request with the ticket's salt as its
`cache_salt`, and collects the engine's answer. The ticket says where the request's state goes.
"""

import re
import secrets
from typing import Annotated, NamedTuple

import msgspec

from prefixstore.protocol.caching import NO_CACHING, Caching
from prefixstore.store.records import Fingerprint

_OUR_SALT = re.compile(r"prefixstore-[0-9a-f]{32}")
# A ticket that nobody has collected by then is forgotten, and any memory that it took is freed.
TICKET_SECONDS = 900.0

_FileName = Annotated[str, msgspec.Meta(pattern=r"^[a-z]+-[0-9a-f]+\Z")]


def cold_salt() -> str:
    return f"prefixstore-{secrets.token_hex(16)}"


def is_our_salt(salt: str | None) -> bool:
    """Its request counts as neither hit nor miss, and gets a state only if its ticket says so."""
    return salt is not None and _OUR_SALT.fullmatch(salt) is not None


class ToSpool(msgspec.Struct, frozen=True, tag=True):
    """Each worker writes its shard to a file, for the builder to commit."""

    folder: _FileName
    """Inside the store's `run` folder."""


class ToMemory(msgspec.Struct, frozen=True, tag=True):
    """The state goes to a slot, and is served under this name once the ticket is collected."""

    name: str
    source: str = ""
    """That of the stored prompt that the state is for, if there is one."""
    renderer: str = ""


class ToProof(msgspec.Struct, frozen=True, tag=True):
    """The state goes to a slot, and serves only the trials of this proof."""

    proof: str
    serves: bytes
    """The tokens to serve it for. Others than its own make a negative control."""


class Trial(msgspec.Struct, frozen=True, tag=True):
    """The state goes nowhere. The engine reports what it made of the request."""

    may_hit: bool = False
    salt: str | None = None
    """The `cache_salt` that its client would have sent."""
    pause: int = 0
    """The token at which a cold prefill is to pause."""
    proof: str = ""
    learned: str = ""
    """A learned prefix's id. The request is looked up with the salt that this was learned under."""
    is_check: bool = False
    """It is for `verify`, or only shows that the engine is there. `status` counts it nowhere."""


class Ticket(msgspec.Struct, frozen=True):
    to: ToSpool | ToMemory | ToProof | Trial
    tokens: bytes = b""
    """The request must have exactly these, unless it is a trial."""
    salt: _FileName = msgspec.field(default_factory=cold_salt)


class Seen(msgspec.Struct, frozen=True):
    """What became of a trial."""

    tokens: bytes = b""
    saved: int = 0
    """The length of the prefix that it hit."""
    miss: str = ""
    paused: bool = False


class Answer(msgspec.Struct, frozen=True):
    adapter: str = ""
    """The digest of the request's adapter."""
    error: str = ""
    retry: bool = False
    checksums: tuple[bytes, ...] = ()
    """Of each rank's spooled shard."""
    seen: Seen = Seen()
    is_adapter_in_doubt: bool = False


class Saved(NamedTuple):
    """One worker's shard."""

    checksum: bytes = b""
    shard: bytes | None = None
    """The bytes themselves, only from a worker that cannot reach the spool."""


class EngineFacts(msgspec.Struct, frozen=True):
    fingerprint: Fingerprint
    max_model_len: int
    step_tokens: int
    """The most tokens that one step computes."""
    pools_every_token: bool = False
    room: int = 0
    """The size of its largest tier for stored states, or 0 if it only builds."""
    caching: Caching = NO_CACHING
    cache_bytes: int = 0
    """The size of vLLM's own cache, on all its workers."""
    has_other_connector: bool = False
