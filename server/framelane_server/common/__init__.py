"""Primitives that every layer uses."""
