"""CUDA without TensorRT: devices, streams, kernels and the JPEG decoder."""

from __future__ import annotations

from framelane_server.common.hardware import configure_cuda_environment

configure_cuda_environment()
