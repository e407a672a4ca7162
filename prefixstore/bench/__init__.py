"""`prefixstore bench`: prefixstore beside its alternatives, on the user's model and traffic."""
