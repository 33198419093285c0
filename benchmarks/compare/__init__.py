"""Compares framelane with its ceilings and a peer. See `python -m benchmarks.compare --help`."""
