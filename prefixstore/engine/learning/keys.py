"""A prompt's key: its tokens, with a digest of each image in place of that image's placeholders.

The history and the index of learned states know a prompt by its key, so they tell two photos apart.
A key only finds a state. `Learned.is_start_of` then compares the tokens and whole identifiers.
"""

from hashlib import shake_128

from prefixstore.engine.view import RequestView
from prefixstore.store.records import TOKEN_BYTES


def key_of(view: RequestView) -> bytes:
    """It is as long as the tokens."""
    if not view.traits.media:
        return view.tokens
    key = bytearray(view.tokens)
    for each in view.traits.media:
        start, end = each.offset * TOKEN_BYTES, each.end * TOKEN_BYTES
        placeholders = view.tokens[start:end]
        digest = shake_128(ascii(each).encode() + placeholders)
        key[start:end] = digest.digest(len(placeholders))
    return bytes(key)
