"""Driving vLLM from outside: rendering prompts, building states, running servers."""
