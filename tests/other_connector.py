"""A second connector that really saves and loads. Those that vLLM ships need a GPU.

It saves the state after each prompt in `TO_SAVE`, and offers it to any request that goes on from
there, whatever its salt. Both of its halves must be in one process.
"""

from dataclasses import dataclass, field

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

TO_SAVE, SAVED, SETTINGS = set(), {}, {"is_async": False, "before_reuse": lambda: None}


@dataclass
class Work(KVConnectorMetadata):
    saves: list = field(default_factory=list)
    loads: list = field(default_factory=list)


class OtherConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        from prefixstore.compat.engine import cache_groups

        super().__init__(vllm_config, role, kv_cache_config)
        self._groups, self._work = cache_groups(kv_cache_config), Work()
        self._requests, self._offers, self._loaded = {}, {}, set()

    def _nothing(self, *args, **kwargs):
        pass

    wait_for_layer_load = save_kv_layer = _nothing

    def _places(self, length, first_token=0):
        """The group and the place in its block table of each page of a state."""
        for number, group in enumerate(self._groups):
            last = (length - 1) // group.block_size
            first = last if group.kind == "recurrent" else first_token // group.block_size
            yield from ((number, place) for place in range(first, last + 1))

    # The scheduler's half

    def on_new_request(self, request):
        self._requests[request.request_id] = request

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        tokens = tuple(request.prompt_token_ids)
        starts = [each for each in SAVED if tokens[:-1][: len(each)] == each]
        longest = max(starts, key=len, default=())
        if len(longest) <= num_computed_tokens:
            return 0, False
        self._offers[request.request_id] = (longest, num_computed_tokens)
        return len(longest) - num_computed_tokens, SETTINGS["is_async"]

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            tokens, local = self._offers.pop(request.request_id)
            assert local + num_external_tokens == len(tokens)
            self._work.loads.append((request.request_id, tokens, local, blocks.get_block_ids()))

    def build_connector_meta(self, scheduler_output):
        for name, count in scheduler_output.num_scheduled_tokens.items():
            request = self._requests[name]
            tokens = tuple(request.prompt_token_ids)
            if tokens in TO_SAVE and request.num_computed_tokens + count == len(tokens):
                tables = scheduler_output.kv_connector_block_state.get_block_ids(name)
                self._work.saves.append((tokens, tables))
        work, self._work = self._work, Work()
        return work

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    # The worker's half

    def handle_preemptions(self, kv_connector_metadata):
        """This is when vLLM's offloading connector saves blocks that are about to be reused."""
        SETTINGS["before_reuse"]()

    def register_kv_caches(self, kv_caches):
        from prefixstore.compat.fingerprint import cache_layers
        from prefixstore.worker.layout import CacheLayout

        self._layout = CacheLayout([cache_layers(group, kv_caches) for group in self._groups])

    def start_load_kv(self, *args, **kwargs):
        for name, tokens, local, tables in self._get_connector_metadata().loads:
            for group, place in self._places(len(tokens), local):
                parts = SAVED[tokens][group, place]
                for bank, part in zip(self._layout.banks[group], parts, strict=True):
                    bank.memory[tables[group][place]].copy_(part)
            if SETTINGS["is_async"]:
                self._loaded.add(name)

    def wait_for_save(self):
        for tokens, tables in self._get_connector_metadata().saves:
            SAVED[tokens] = {
                (group, place): [
                    torch.clone(bank.memory[tables[group][place]])
                    for bank in self._layout.banks[group]
                ]
                for group, place in self._places(len(tokens))
            }

    def get_finished(self, finished_req_ids):
        loaded, self._loaded = self._loaded, set()
        return None, loaded or None
