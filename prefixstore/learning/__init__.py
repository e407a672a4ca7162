"""The record of recent requests, what to learn from it, and what `status` advises."""
