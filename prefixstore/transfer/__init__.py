"""Moving state bytes between the store, the memory tiers and an engine's cache."""
