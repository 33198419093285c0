"""Imports Transformers and timm checkpoints."""
