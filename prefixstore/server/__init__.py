"""vLLM's front side: starting it, stopping it, and what runs in its API server."""
