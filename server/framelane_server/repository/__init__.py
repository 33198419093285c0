"""Decides which models are served: polls their directories, and swaps versions without downtime."""
