"""Every use of vLLM's internals. Code here is chosen by what vLLM offers, not by its version."""
