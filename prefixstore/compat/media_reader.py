"""Reading a request's images, with the tokens beside them at which vLLM cannot end a chunk."""

from typing import Any

from prefixstore.protocol.media import Media

# A test has shown that a state can hold these.
_LEARNABLE = ("image", "video")
# A learned state keeps its images' identifiers, and a client's `uuid` can be of any length.
_LONGEST_IDENTIFIER = 1024


class MediaReader:
    def __init__(self, config: Any) -> None:
        scheduler, multimodal = config.scheduler_config, config.model_config.multimodal_config
        self._block = config.cache_config.block_size
        self._chunks_prefills = scheduler.enable_chunked_prefill
        self._prunes = multimodal is not None and multimodal.is_multimodal_pruning_enabled()
        self._lead = 0
        """So many tokens before an item count as part of it, so that no state ends among them."""
        if self._prunes:
            # vLLM then finds an item's positions from the start token before it, and dies if a
            # chunk begins between the two.
            self._lead = 1
        if scheduler.disable_chunked_mm_input:
            # vLLM then ends no chunk where a drafter would read ahead into the item.
            self._lead = max(self._lead, getattr(config, "num_prefill_lookahead_tokens", 0))

    def read(self, request: Any) -> tuple[Media, ...]:
        if self._must_run_as_on_stock(request):
            return (Media(0, request.num_prompt_tokens),)
        return tuple(sorted(map(self._item, request.mm_features)))

    def can_pause(self, request: Any) -> bool:
        """Without chunked prefill, vLLM schedules all of a request with media, or none of it."""
        return self._chunks_prefills and not self._must_run_as_on_stock(request)

    def _must_run_as_on_stock(self, request: Any) -> bool:
        """A hit or a pause has the next chunk stop at a block's end. Under pruning, no item may
        begin there."""
        offsets = (each.mm_position.offset for each in request.mm_features)
        return self._prunes and any(offset % self._block == 0 for offset in offsets)

    def _item(self, feature: Any) -> Media:
        kind, identifier, place = feature.modality, feature.identifier, feature.mm_position
        if self._prunes or kind not in _LEARNABLE or len(identifier) > _LONGEST_IDENTIFIER:
            identifier = ""  # which ends the prefix
        start = max(0, place.offset - self._lead)
        return Media(start, place.offset + place.length - start, kind, identifier)
