"""Counting what becomes of requests, and what other settings would have saved."""
