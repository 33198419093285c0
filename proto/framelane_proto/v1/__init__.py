"""The native API, `framelane.v1`."""
