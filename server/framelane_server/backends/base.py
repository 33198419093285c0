"""The interface through which the device process and the commands use a GPU or the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from framelane_server.common.memory import DeviceMemory
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.model import Model
from framelane_server.scheduling.decoding import DecodeStage
from framelane_server.scheduling.jobs import Lane, RangePinner


class LayerProfile(NamedTuple):
    layer_timings: Sequence[tuple[str, float]]  # Each layer's name and seconds per batch, in order.
    dumped_tensor: NDArray[Any] | None  # The requested intermediate tensor.


class Backend(Protocol):
    """Every method may block, and is called from a worker thread, unless it names the loop."""

    def attach_event_loop(self) -> None:
        """Bind to the running event loop. Called once, before any lane runs."""

    def check_device(self) -> None:
        """Raise `DeviceLostError` if the device has failed, even while it is idle."""

    def create_lanes(self, model: Model) -> list[Lane]:
        """Build and verify `model`, and return its lanes, warmed up."""

    def create_decode_stage(self) -> DecodeStage:
        """Called once, on the event loop, after an image model's lanes have been created."""

    def get_range_pinner(self) -> RangePinner:
        """Called on the event loop, and only on a GPU."""

    def close_lanes(self, lanes: list[Lane]) -> None:
        """Free idle lanes and their model. Empties `lanes`, which must be the last reference."""

    def read_plan_signature(self, plan: bytes, inputs: Sequence[TensorSpec] = ()) -> Signature:
        """Return the tensors of a user's TensorRT plan, or raise `ModelError` if it cannot run."""

    def profile_layers(
        self, model: Model, inputs: Sequence[NDArray[Any]], tensor: str | None
    ) -> LayerProfile:
        """Time the network on `inputs` in its serving precision, and dump `tensor` if given."""

    def read_memory(self, memory: DeviceMemory) -> bytes:
        """Copy from memory that `open_ipc` has mapped."""

    def write_memory(self, address: int, data: bytes) -> None: ...

    def open_ipc(self, handle: bytes) -> DeviceMemory:
        """Map another process's GPU memory."""

    def close_ipc(self, memory: DeviceMemory) -> None: ...
