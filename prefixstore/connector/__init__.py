"""The vLLM connector. Its two classes are the only public names here."""

from prefixstore.compat.plugging import plug_in
from prefixstore.connector.front import PrefixStoreConnector
from prefixstore.connector.multi import MultiConnector

__all__ = ["MultiConnector", "PrefixStoreConnector"]

# vLLM imports this while it settles its configuration, before it makes anything else.
plug_in(PrefixStoreConnector.__name__)
