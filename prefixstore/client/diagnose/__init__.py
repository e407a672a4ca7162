"""Explaining misses, and comparing hits with cold prefills."""
