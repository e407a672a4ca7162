"""The admin routes, their port and their client."""
