"""The Open Inference Protocol with Triton's extensions. `rest` is imported only if it is used."""

from __future__ import annotations

from framelane_server.api.open_inference.service import OpenInferenceService

__all__ = ["OpenInferenceService"]
