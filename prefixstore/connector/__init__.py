"""The vLLM connector. `PrefixStoreConnector` is the only public name here."""

import vllm

from prefixstore.versions import supported_release

# Before anything else is imported from vLLM, so that another version gets a clear message.
supported_release(vllm.__version__)

from prefixstore.connector.front import PrefixStoreConnector  # noqa: E402

__all__ = ["PrefixStoreConnector"]
