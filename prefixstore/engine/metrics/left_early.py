"""Finding the registered prompt that a request was meant to start with, and leaves early.

Such a request still has most of the prompt's text, and computes it. It is told by whole pieces of
that text, and never by where it leaves, so the count shows a client no more than a hit would.
"""

from prefixstore.engine.admission import Admission
from prefixstore.engine.eligibility import bar, refusal
from prefixstore.engine.states.catalog import Catalog, Entry
from prefixstore.store.records import TOKEN_BYTES

PIECE_TOKENS, _MOST_PIECES = 16, 8
# Prompts that open alike sort side by side, so a few on each side of the request are compared.
_NEIGHBOURS = 8


def prompt_left_early(admission: Admission, catalog: Catalog) -> str | None:
    view, cached = admission.view, admission.cached_tokens
    if view.prompt_length - cached < 2 * PIECE_TOKENS or not catalog.longest or bar(view.traits):
        return None
    computed = view.tokens[cached * TOKEN_BYTES :]
    best, most = None, 0
    nearby = catalog.nearby(view.tokens, _NEIGHBOURS)
    for entry in nearby:
        is_allowed = refusal(view.traits, 0, entry.common, entry.adapter) is None
        if is_allowed and (found := _pieces_computed(entry, cached, computed)) > most:
            best, most = entry, found
    if best is None:
        return None
    # If it has all of this prompt or of a longer one, it has missed for some other reason.
    matched = (each for each in nearby if view.tokens.startswith(each.tokens))
    return None if any(each.length >= best.length for each in matched) else best.name


def _pieces_computed(entry: Entry, cached: int, computed: bytes) -> int:
    """Of the prompt's pieces past the `cached` tokens. It is 0 unless most of them are there."""
    step = max(PIECE_TOKENS, entry.length // _MOST_PIECES)
    starts = [at for at in range(0, entry.length - PIECE_TOKENS + 1, step) if at >= cached]
    pieces = (entry.tokens[at * TOKEN_BYTES : (at + PIECE_TOKENS) * TOKEN_BYTES] for at in starts)
    found = sum(piece in computed for piece in pieces)
    return found if found >= 2 and 2 * found > len(starts) else 0
