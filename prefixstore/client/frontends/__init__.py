"""A server or an `LLM`, as something that renders and runs requests."""
