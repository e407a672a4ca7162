"""A connector that does no work at all, to show what vLLM itself spends on having one."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

SETTINGS = {
    "kv_connector": "IdleConnector",
    "kv_connector_module_path": __name__,
    "kv_role": "kv_producer",
}


class IdleConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    offer = 0

    def _nothing(self, *args: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = build_connector_meta = _nothing

    def get_num_new_matched_tokens(self, request: Any, local: int) -> tuple[int, bool]:
        return self.offer, False

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return False, None
