"""Opening an object store, with the endpoint and credentials in the provider's usual variables."""

import os
from typing import Any
from urllib.parse import urlsplit

from obstore.store import ObjectStore, from_url


def open_bucket(url: str, retries: Any = None) -> ObjectStore:
    client: Any = {"allow_http": True} if _has_http_endpoint(urlsplit(url).scheme) else None
    return from_url(url, retry_config=retries, client_options=client)


def _has_http_endpoint(scheme: str) -> bool:
    """Writing http:// in the endpoint is consent enough."""
    if scheme == "gs":
        return False
    start = "AWS_ENDPOINT" if scheme == "s3" else "AZURE_STORAGE_ENDPOINT"
    endpoints = [value for name, value in os.environ.items() if name.startswith(start)]
    return any(each.lower().startswith("http://") for each in endpoints)
