"""The commands that run a model without serving it."""
