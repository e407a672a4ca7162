"""vLLM's MultiConnector, but the longest offer wins, and not the first.

It keeps the name, because vLLM looks inside a connector's settings only under that name.
"""

from typing import Any

from prefixstore.compat import interfaces
from prefixstore.compat.neighbours import children, choose_child, is_remote_prefill
from prefixstore.connector.front import PrefixStoreConnector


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
        order = sorted(children(self), key=lambda each: isinstance(each, PrefixStoreConnector))
        chosen, longest, is_async = None, 0, False
        for child in order:
            is_ours = isinstance(child, PrefixStoreConnector)
            if is_ours:
                tokens, loads_async = child.offer(request, num_computed_tokens, longest)
            else:
                tokens, loads_async = child.get_num_new_matched_tokens(
                    request, num_computed_tokens, *args, **kwargs
                )
            if tokens is None:
                return None, False
            if tokens > longest or (is_ours and tokens == longest > 0):
                chosen, longest, is_async = child, tokens, loads_async
        choose_child(self, request, chosen)
        return longest, is_async
