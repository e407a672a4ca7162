"""Finding the registered prompt that a request was meant to start with, and leaves early.

Such a request still has most of the prompt's text, and computes it. Prompts are cut into pieces of
16 tokens, which are looked for in the request. A client can read the count in the metrics, so it
depends only on whole pieces: a client who has half of a prompt can test a guess at another piece,
but never at a single token.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prefixstore.engine.admission import Admission
from prefixstore.engine.eligibility import UNMATCHED, refusal
from prefixstore.engine.series import MAX_PROMPT_LABELS
from prefixstore.engine.states.catalog import Catalog, Entry
from prefixstore.store.records import TOKEN_BYTES

PIECE_TOKENS = 16
_PIECE_BYTES = PIECE_TOKENS * TOKEN_BYTES
# Of a longer prompt, only so many first tokens are looked for.
_MOST_TOKENS = 4096
# A request may have this many tokens more than the prompt, before the prompt's last piece.
_MOST_INSERTED = 1024


class PromptPieces:
    """Those of the catalog as it is now, or none if its prompts are too many for a label each."""

    def __init__(self, catalog: Catalog) -> None:
        self._prompts: dict[str, Entry] = {}
        self._owners: dict[bytes, list[str]] = defaultdict(list)
        for name in catalog.names(MAX_PROMPT_LABELS):
            for whole in catalog.entries_of([name])[:1]:
                self._prompts[name] = whole
                starts = range(0, _piece_count(whole) * _PIECE_BYTES, _PIECE_BYTES)
                for piece in {whole.tokens[at : at + _PIECE_BYTES] for at in starts}:
                    self._owners[piece].append(name)
        self._reach = min(catalog.longest, _MOST_TOKENS) + _MOST_INSERTED

    def prompt_left_early(self, admission: Admission) -> str | None:
        view, cached = admission.view, admission.cached_tokens
        if not self._prompts or view.prompt_length - cached < 2 * PIECE_TOKENS:
            return None
        if not (isinstance(admission.decision, Entry) or admission.decision in UNMATCHED):
            return None
        computed = view.tokens[cached * TOKEN_BYTES : self._reach * TOKEN_BYTES]
        found = Counter(
            name for piece in {*self._pieces_in(computed)} for name in self._owners[piece]
        )
        best, best_margin = None, 0
        for name, pieces in found.items():
            prompt = self._prompts[name]
            absent = _piece_count(prompt) - cached // PIECE_TOKENS - pieces
            may_use_it = refusal(view.traits, 0, prompt.common, prompt.adapter) is None
            if may_use_it and pieces >= 2 and pieces - absent > best_margin:
                best, best_margin = name, pieces - absent
        if best is not None and view.tokens.startswith(self._prompts[best].tokens):
            return None  # it has the whole prompt, whose state was not to be had
        return best

    def _pieces_in(self, tokens: bytes) -> Iterator[bytes]:
        """Any 16 tokens in a row of a prompt's text hold the start of a piece. Where none starts,
        it leaps ever further, so that a request with no prompt in it costs little."""
        at, leap = 0, _PIECE_BYTES
        while at < len(tokens):
            for start in range(at, at + _PIECE_BYTES, TOKEN_BYTES):
                if (piece := tokens[start : start + _PIECE_BYTES]) in self._owners:
                    yield piece
                    at, leap = start + _PIECE_BYTES, _PIECE_BYTES
                    break
            else:
                at, leap = at + leap, leap + _PIECE_BYTES


def _piece_count(prompt: Entry) -> int:
    return min(prompt.length, _MOST_TOKENS) // PIECE_TOKENS
