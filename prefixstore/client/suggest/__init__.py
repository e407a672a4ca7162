"""Finding the prefixes in a request log that are worth registering."""
