"""What runs in vLLM's API server. `config --args` prints the name of the middleware."""
