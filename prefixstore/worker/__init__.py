"""Moving state bytes between the store, the memory tiers and vLLM's cache."""
