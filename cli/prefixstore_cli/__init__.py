"""The `prefixstore` command. Nothing here is a Python API."""
