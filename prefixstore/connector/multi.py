"""vLLM's MultiConnector, but ours serves a request only if the others offer it no more.

The others are asked first, by vLLM's own rule and as they would be without us. It keeps the name,
because vLLM looks inside a connector's settings only under that name.
"""

from typing import Any

from prefixstore.common.errors import UsageError
from prefixstore.compat import interfaces
from prefixstore.compat.neighbours import children, choose_child
from prefixstore.compat.zeroing import spare_overwritten_blocks
from prefixstore.connector.front import PrefixStoreConnector
from prefixstore.protocol.tickets import is_our_salt

_WAIT = None, False


class MultiConnector(interfaces.MultiBase):
    takes_longest_offer = True

    def __init__(
        self, vllm_config: Any, role: Any, kv_cache_config: Any, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config, *args, **kwargs)
        ours = [each for each in children(self) if isinstance(each, PrefixStoreConnector)]
        if len(ours) != 1:
            raise UsageError(
                "prefixstore's MultiConnector must list prefixstore's connector once. Print the "
                "value with `prefixstore config --beside`."
            )
        self._ours = ours[0]
        self._others = [each for each in children(self) if each is not self._ours]
        self._ours.hear_of_multi(self)

    @property
    def supports_transfer_polling(self) -> bool:
        """Ours has no transfer to poll for, and does not mind being asked."""
        return all(each.supports_transfer_polling for each in self._others)

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """If so, vLLM counts attention blocks as held even where it lacks their recurrent state."""
        if self.others_can_share and self._ours.may_share_blocks:
            return True
        # Only our scheduler class can take that back for a request that the others serve.
        return self._ours.supports_divergent_local_hybrid_hits and self._ours.has_scheduler_class

    @property
    def others_can_share(self) -> bool:
        return all(each.supports_divergent_local_hybrid_hits for each in self._others)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int, *args: Any, **kwargs: Any
    ) -> tuple[int | None, bool]:
        local = start = num_computed_tokens
        shares_blocks = self._ours.scheduler and self._ours.scheduler_half.shares_blocks(request)
        others_start_earlier = shares_blocks and not self.others_can_share
        if others_start_earlier:
            start = self._ours.scheduler_half.held_without_sharing(request)
        theirs, is_async = super().get_num_new_matched_tokens(request, start, *args, **kwargs)
        if theirs is None:
            return _WAIT
        # Some connectors ignore salts, and would serve a build that must be cold.
        if is_our_salt(request.cache_salt):
            theirs, is_async = 0, False

        # Ours is asked last, so that it loads and learns nothing that another would beat.
        their_end = start + theirs if theirs else 0
        ours, _ = self._ours.get_num_new_matched_tokens(request, local, others_tokens=their_end)
        if ours is None:
            return _WAIT
        if ours and local + ours >= their_end:  # in a tie too, as our copy is the quickest
            choose_child(self, request, self._ours, local, ours)
            return ours, False
        if theirs and others_start_earlier and self._ours.scheduler is not None:
            self._ours.scheduler.stop_sharing(request.request_id, start)
            return _WAIT
        return theirs, is_async

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        """Only afterwards is the list of blocks to zero cut. An offloader learns from it which
        blocks it must save before they are reused."""
        metadata = super().build_connector_meta(scheduler_output)
        ours = metadata.metadata[children(self).index(self._ours)]
        spare_overwritten_blocks(scheduler_output, ours.orders.inject)
        return metadata

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        """Ours runs last. It zeroes a build's blocks, which the others may have still to save."""
        pairs = zip(children(self), kv_connector_metadata.metadata, strict=True)
        for child, metadata in sorted(pairs, key=lambda pair: pair[0] is self._ours):
            child.handle_preemptions(metadata)
