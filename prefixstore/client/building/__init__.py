"""Registering, applying and rebuilding, on any frontend."""
