"""vLLM's MultiConnector, but the longest offer wins, and not the first.

It keeps the name, because vLLM looks inside a connector's settings only under that name.
"""

from typing import Any

from prefixstore.compat import interfaces
from prefixstore.compat.neighbours import children, choose_child, is_remote_prefill
from prefixstore.connector.front import PrefixStoreConnector
from prefixstore.control.tickets import SALT_PREFIX


class MultiConnector(interfaces.MultiBase):
    takes_longest_offer = True

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int, *args: Any, **kwargs: Any
    ) -> tuple[int | None, bool]:
        if is_remote_prefill(request):  # we offer it nothing, and the others keep their order
            answer: tuple[int | None, bool] = super().get_num_new_matched_tokens(
                request, num_computed_tokens, *args, **kwargs
            )
            return answer
        # Ours is asked last, so that it loads and builds nothing that another would beat.
        chosen, longest, is_async = None, 0, False
        # Some connectors ignore salts, and would serve a build that must be cold.
        is_for_us_alone = (request.cache_salt or "").startswith(SALT_PREFIX)
        for child in sorted(children(self), key=_is_ours):
            is_ours = _is_ours(child)
            if is_ours:
                tokens, loads_async = child.offer(request, num_computed_tokens, longest)
            else:
                tokens, loads_async = child.get_num_new_matched_tokens(
                    request, num_computed_tokens, *args, **kwargs
                )
            if tokens is None:
                return None, False
            wins_tie = is_ours and tokens > 0  # our copy is the quickest
            is_better = tokens > longest or (tokens == longest and wins_tie)
            if is_better and (is_ours or not is_for_us_alone):
                chosen, longest, is_async = child, tokens, loads_async
        choose_child(self, request, chosen)
        return longest, is_async

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        """Ours runs last. It zeroes a build's blocks, which the others may have still to save."""
        pairs = zip(children(self), kv_connector_metadata.metadata, strict=True)
        for child, metadata in sorted(pairs, key=lambda pair: _is_ours(pair[0])):
            child.handle_preemptions(metadata)


def _is_ours(connector: Any) -> bool:
    return isinstance(connector, PrefixStoreConnector)
