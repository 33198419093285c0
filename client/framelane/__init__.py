"""The framelane client."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from framelane.async_client import AsyncClient as AsyncClient
    from framelane.client import Client as Client
    from framelane.errors import FramelaneError as FramelaneError
    from framelane.frames import File as File
    from framelane.frames import MemoryRange as MemoryRange
    from framelane.frames import Pixels as Pixels
    from framelane.frames import Region as Region
    from framelane.frames import SharedPixels as SharedPixels
    from framelane.results import Box as Box
    from framelane.results import Class as Class
    from framelane.results import Detection as Detection
    from framelane.results import LoadError as LoadError
    from framelane.results import Model as Model
    from framelane.results import Models as Models
    from framelane.results import OrientedBox as OrientedBox
    from framelane.results import Prediction as Prediction
    from framelane.results import Result as Result
    from framelane.results import Step as Step
    from framelane.results import StreamResult as StreamResult
    from framelane.results import Tensors as Tensors
    from framelane.results import TensorSpec as TensorSpec
    from framelane.security import TLS as TLS
    from framelane.video import VideoResult as VideoResult
else:
    # Names are imported lazily, so `--help` needs no NumPy and the frame classes need no gRPC.
    _MODULE_BY_NAME = {
        "AsyncClient": "async_client",
        "Client": "client",
        "TLS": "security",
        "VideoResult": "video",
        "FramelaneError": "errors",
        **dict.fromkeys(["File", "MemoryRange", "Pixels", "Region", "SharedPixels"], "frames"),
        **dict.fromkeys(
            ["Class", "Model", "Prediction", "Result", "Step", "StreamResult"], "results"
        ),
        **dict.fromkeys(
            ["Box", "Detection", "LoadError", "Models", "OrientedBox", "Tensors", "TensorSpec"],
            "results",
        ),
    }
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'framelane' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"framelane.{_MODULE_BY_NAME[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


DEFAULT_PORT = 8001
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
DEFAULT_CONNECTIONS = 4
DEFAULT_RETRY_SECONDS = 30
DEFAULT_TOP_K = 5
MAX_TOP_K = 100
