"""Loads models from files: model directories, Triton repositories and checkpoints."""
