"""The history of recent requests, and the states that are learned from it."""
