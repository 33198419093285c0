"""The GPU backend, which runs networks on TensorRT."""
