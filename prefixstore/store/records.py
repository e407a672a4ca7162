"""The records of format 1, their keys and their checksummed encoding."""

import functools
import json
import re
import struct
import sys
import textwrap
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import msgspec
from blake3 import blake3
from xxhash import xxh3_128_digest

from prefixstore.common import arguments
from prefixstore.common.errors import DamageError

if TYPE_CHECKING:
    from prefixstore.prompts.manifest import Manifest

FORMAT = 1
CHUNK_BYTES = 2**20
TOKEN_BYTES = 4
MAX_TOKENS = 2**22
MAX_STATES = 16
_DIGEST_BYTES, _CHECKSUM_BYTES = 32, 16
_REFERENCE_BYTES = _DIGEST_BYTES + _CHECKSUM_BYTES

SETTINGS_KEY = b"m/settings"
PROMPTS, FINGERPRINTS, BINDINGS, STATES, CHUNKS = b"p/", b"f/", b"b/", b"s/", b"c/"
# py-lmdb reads in the whole value of any key that it passes, so a chunk's bytes are kept apart from
# the empty record that says it is there, and after all other keys.
CHUNK_DATA = b"x/"

Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
OptionalDigest = Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{64})?\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**50)]
Kind = Literal["attention", "window", "recurrent"]
Buffer = bytes | memoryview
T = TypeVar("T")


def digest(data: Buffer) -> str:
    return blake3(data).hexdigest()


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """On the hit path. Since 0.35 vLLM keeps tokens in an array, which need only be copied."""
    if isinstance(tokens, array) and tokens.itemsize == TOKEN_BYTES and sys.byteorder == "little":
        return tokens.tobytes()
    return struct.pack(f"<{len(tokens)}I", *tokens)


def unpack_tokens(data: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(data) // TOKEN_BYTES}I", data))


class Settings(msgspec.Struct, frozen=True):
    model: str = ""
    vllm_args: tuple[str, ...] = ()
    device_budget: Count | None = None
    host_budget: Count | None = None
    fingerprint: OptionalDigest = ""
    renderer: OptionalDigest = ""
    inputs: str = ""
    # Left out of the record unless set, so that the others keep their released bytes.
    learn: bool | msgspec.UnsetType = msgspec.UNSET
    learn_budget: Count | msgspec.UnsetType = msgspec.UNSET

    def following(self, manifest: "Manifest") -> "Settings":
        """With a manifest's own, unless it holds only text."""
        if not manifest.model:
            return self
        return msgspec.structs.replace(
            self,
            model=arguments.located(manifest.model, manifest.base),
            vllm_args=arguments.anchored(manifest.vllm_args, manifest.base),
            device_budget=manifest.device_budget,
            host_budget=manifest.host_budget,
            learn=manifest.learn or msgspec.UNSET,
            learn_budget=msgspec.UNSET if manifest.learn_budget is None else manifest.learn_budget,
        )

    def without_secrets(self) -> "Settings":
        return msgspec.structs.replace(self, vllm_args=arguments.without_secrets(self.vllm_args))


class Group(msgspec.Struct, frozen=True):
    kind: Kind
    block_size: Count
    page_bytes: Count
    window: Count = 0

    def __post_init__(self) -> None:
        if (self.block_size == 0) != (self.kind == "recurrent"):
            raise ValueError("only a recurrent group has no block size")


class Fingerprint(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    fields: dict[str, str]
    groups: tuple[Group, ...]
    ranks: Count
    block_size: Count
    aliases: Annotated[tuple[str, ...], msgspec.Meta(max_length=10_000)] = ()
    """Other identities of the same weights. They are not part of the id."""

    @functools.cached_property
    def ids(self) -> frozenset[str]:
        """Every id that this engine's states may have been stored under."""
        weights = self.fields.get("weights", "")
        others = (
            {k: v.replace(weights, each) for k, v in self.fields.items()} for each in self.aliases
        )
        return frozenset({self.id, *(msgspec.structs.replace(self, fields=f).id for f in others)})

    @functools.cached_property
    def id(self) -> str:
        groups = [[g.kind, g.block_size, g.page_bytes, g.window] for g in self.groups]
        text = json.dumps([self.fields, groups, self.ranks], sort_keys=True, separators=(",", ":"))
        return digest(text.encode())

    @functools.cached_property
    def recurrent(self) -> bool:
        return any(group.kind == "recurrent" for group in self.groups)

    @property
    def is_on_cpu(self) -> bool:
        return not self.fields.get("device", "").startswith(("cuda", "rocm"))

    @property
    def chunk_alignment(self) -> int:
        """Under VLLM_BATCH_INVARIANT, a prefill can go on only from a multiple of this."""
        return int(self.fields.get("chunk_alignment", 1))

    def fitted(self, tokens: int) -> int:
        """The length of the state for a prefix of so many tokens. It may be 0.

        At a block's end, vLLM may hold the attention blocks without the recurrent state, and then
        leaves no token for us to supply. A little earlier, it always does.
        """
        step = self.chunk_alignment
        tokens -= tokens % step
        at_block_end = any(g.block_size and tokens % g.block_size == 0 for g in self.groups)
        return tokens - step if tokens and self.recurrent and at_block_end else tokens

    def stock_tokens(self, tokens: int) -> int:
        """How many of a prefix's tokens vLLM's own cache could hold."""
        return tokens - tokens % self.block_size if self.block_size else 0

    def differences(self, other: "Fingerprint") -> list[str]:
        """Each field that differs, as `name (ours here, theirs there)`."""
        found = [
            f"{name} ({self._shown(name)} here, {other._shown(name)} there)"
            for name in self.fields | other.fields
            if self.fields.get(name) != other.fields.get(name)
        ]
        return found or ([] if self.id == other.id else ["cache groups"])

    def _shown(self, name: str) -> str:
        """Digests are cut to their start, and a long value at a word's end."""
        value = re.sub(r"([0-9a-f]{8})[0-9a-f]{24,}", r"\1…", self.fields.get(name, "unset"))
        return textwrap.shorten(value, 100, placeholder=" …")


class ChunkRef(msgspec.Struct, frozen=True):
    digest: str
    checksum: bytes
    offset: int
    size: int

    def matches(self, data: Buffer, deep: bool = False) -> bool:
        intact = len(data) == self.size and xxh3_128_digest(data) == self.checksum
        return intact and (not deep or digest(data) == self.digest)


class Shard(msgspec.Struct, frozen=True):
    size: Count
    chunks: bytes

    def __post_init__(self) -> None:
        if len(self.chunks) != -(-self.size // CHUNK_BYTES) * _REFERENCE_BYTES:
            raise ValueError("the chunk list does not fit the shard's size")

    @classmethod
    def of(cls, chunks: Iterable[Buffer]) -> "Shard":
        size, references = 0, []
        for chunk in chunks:
            size += len(chunk)
            references.append(blake3(chunk).digest() + xxh3_128_digest(chunk))
        return cls(size, b"".join(references))

    def refs(self, first: int = 0, count: int = sys.maxsize) -> Iterator[ChunkRef]:
        for index in range(len(self.chunks) // _REFERENCE_BYTES)[first:][:count]:
            at, offset = index * _REFERENCE_BYTES, index * CHUNK_BYTES
            yield ChunkRef(
                self.chunks[at : at + _DIGEST_BYTES].hex(),
                self.chunks[at + _DIGEST_BYTES : at + _REFERENCE_BYTES],
                offset,
                min(CHUNK_BYTES, self.size - offset),
            )


def state_id(fingerprint: str, adapter: str, tokens: bytes) -> str:
    return digest(f"{fingerprint}/{adapter}/".encode() + tokens)


def revised_state(revision: str) -> str:
    """The id of the state that this is a revision of."""
    return revision.partition("/")[0]


class State(msgspec.Struct, frozen=True):
    fingerprint: Digest
    adapter: OptionalDigest
    tokens: Annotated[bytes, msgspec.Meta(min_length=1, max_length=MAX_TOKENS * TOKEN_BYTES)]
    shards: Annotated[tuple[Shard, ...], msgspec.Meta(min_length=1, max_length=1024)]

    def __post_init__(self) -> None:
        if len(self.tokens) % TOKEN_BYTES:
            raise ValueError("the tokens are not whole")

    @property
    def id(self) -> str:
        return state_id(self.fingerprint, self.adapter, self.tokens)

    @property
    def revision(self) -> str:
        """The id and a digest of the bytes, which a rebuild or a pull can change under one id."""
        return f"{self.id}/{digest(b''.join(shard.chunks for shard in self.shards))[:32]}"

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def refs(self) -> Iterator[ChunkRef]:
        return (ref for shard in self.shards for ref in shard.refs())


class Stop(msgspec.Struct, frozen=True):
    """Where one of a prompt's states ends, in words."""

    kind: Annotated[str, msgspec.Meta(max_length=200)]
    ending: Annotated[str, msgspec.Meta(max_length=200)]


class Binding(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    source: Digest
    fingerprint: Digest
    renderer: Digest
    adapter: OptionalDigest
    states: Annotated[tuple[Digest, ...], msgspec.Meta(min_length=1, max_length=MAX_STATES)]
    dated: bool
    created: Count
    stops: Annotated[tuple[Stop, ...], msgspec.Meta(max_length=MAX_STATES)] = ()
    """One for each state. None for token ids, or if it was built with whole prefixes only."""

    @property
    def engine(self) -> str:
        return f"{self.fingerprint}/{self.renderer}"

    @property
    def key(self) -> bytes:
        return bindings_key(self.name) + self.engine.encode()


class Built(msgspec.Struct, frozen=True):
    """What serves a prompt on one engine."""

    binding: Binding
    fingerprint: Fingerprint
    states: tuple[State, ...]
    """Those of the binding's states that the store may lack."""


def key(kind: bytes, name: str) -> bytes:
    return kind + name.encode(errors="replace")


def bindings_key(name: str) -> bytes:
    """What the keys of all of one prompt's bindings start with."""
    return key(BINDINGS, name) + b"\0"


def seal(key: bytes, record: object) -> bytes:
    payload = msgspec.msgpack.encode(record)
    return xxh3_128_digest(key + payload) + payload


def is_sealed(key: bytes, data: Buffer) -> bool:
    return xxh3_128_digest(key + data[_CHECKSUM_BYTES:]) == data[:_CHECKSUM_BYTES]


def holds(data: Buffer, kind: type) -> bool:
    """Whether these are the bytes that a record of this kind would be sealed as, under some key."""
    with suppress(ValueError, RecursionError):
        payload = data[_CHECKSUM_BYTES:]
        return msgspec.msgpack.encode(_decoder(kind).decode(payload)) == payload
    return False


def unseal(key: bytes, data: Buffer, kind: type[T]) -> T:
    if not is_sealed(key, data):
        raise DamageError(f"The record {key[:80]!r} fails its checksum.")
    try:
        record: T = _decoder(kind).decode(data[_CHECKSUM_BYTES:])  # type: ignore[arg-type]
    except (ValueError, RecursionError) as error:
        raise DamageError(f"The record {key[:80]!r} is malformed: {error}.") from None
    return record


@functools.cache
def _decoder(kind: type) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)
