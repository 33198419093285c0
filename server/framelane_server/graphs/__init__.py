"""Reads, inspects and rewrites ONNX graphs."""
