"""The record of recent requests, and the states that are learned from it."""
