"""What `explain` asks of the engines that run on a store.

Only a user who may write the store reaches their sockets, and that user may run `show` too.
"""

from contextlib import suppress

from prefixstore.client.learned_prefixes import learned_states
from prefixstore.common.errors import PrefixStoreError
from prefixstore.engine.eligibility import Traits, is_enough_from_vllm, refusal
from prefixstore.engine.states.catalog import LEARNED, Entry
from prefixstore.protocol.caching import Caching
from prefixstore.protocol.channel import sockets_on
from prefixstore.protocol.messages import (
    FindSharedStarts,
    GetStatus,
    ListPrepared,
    Prepared,
    Status,
)
from prefixstore.store.records import TOKEN_BYTES, digest
from prefixstore.store.store import Store


def is_distrusted(store: Store) -> bool:
    with suppress(PrefixStoreError):
        return any(each.ask(GetStatus(), Status).doubt for each in sockets_on(store.folder))
    return False


def learned(store: Store, traits: Traits) -> list[Entry] | None:
    """Those of text alone, or None if no server learns."""
    salt = digest(traits.salt.encode(errors="replace")) if traits.salt else ""
    with suppress(PrefixStoreError):
        return [
            Entry("", f"{LEARNED} {s.id}", s.tokens, len(s.tokens) // TOKEN_BYTES, s.size)
            for s in learned_states(sockets_on(store.folder))
            if (s.salt, s.adapter) == (salt, traits.adapter_name) and not s.media
        ]
    return None


def prepared(store: Store, traits: Traits) -> list[Entry]:
    found: list[Prepared] = []
    for engine in sockets_on(store.folder):
        with suppress(PrefixStoreError):
            found += engine.ask(ListPrepared(), list[Prepared])
    return [
        Entry("", each.name, each.tokens, len(each.tokens) // TOKEN_BYTES, 0)
        for each in found
        if refusal(traits, 0, False, each.adapter) is None
    ]


def cached_by_vllm(store: Store, tokens: bytes, traits: Traits, caching: Caching) -> int:
    """The tokens that vLLM's own blocks hold, if that is most of what recent requests share with
    these. Otherwise 0."""
    question = FindSharedStarts(tokens, traits.salt or "", traits.adapter_name)
    starts = []
    for engine in sockets_on(store.folder):
        with suppress(PrefixStoreError):
            starts += engine.ask(question, list[int])
    served = (each for each in starts if is_enough_from_vllm(caching.whole_blocks(each), each))
    return caching.whole_blocks(max(served, default=0))
