"""The framelane server."""
