"""Registering, rebuilding, explaining and verifying, on any frontend."""
