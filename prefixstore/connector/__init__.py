"""The vLLM connector. `PrefixStoreConnector` is the only public name here."""

from prefixstore.compat.plugging import plug_in
from prefixstore.connector.front import PrefixStoreConnector

__all__ = ["PrefixStoreConnector"]

# vLLM imports this while it settles its configuration, before it makes anything else.
plug_in(PrefixStoreConnector.__name__)
