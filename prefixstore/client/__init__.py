"""What commands and the Python API do to a store or an engine: build, diagnose and suggest."""
