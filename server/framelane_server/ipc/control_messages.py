"""What the supervisor and its workers exchange: launch specifications and control messages.

The supervisor imports this module before it starts its workers, so it must not import NumPy.
"""

from __future__ import annotations

import socket
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from framelane_server.common.config import Config
from framelane_server.ipc.codec import Message
from framelane_server.ipc.ring import Ring
from framelane_server.ipc.shared_memory import RegisteredMemory
from framelane_server.loaders.sources import ModelSource
from framelane_server.telemetry.statistics import VersionStatistics

# A job id is its front end's worker id followed by a counter of this many bits. Worker ids are
# never reused, so a result cannot reach a front end's replacement.
JOB_COUNTER_BITS = 44


class WorkerSockets(NamedTuple):
    """One side of the connection between a worker and the supervisor."""

    channel_socket: socket.socket
    descriptor_socket: socket.socket  # Carries the sockets that connect front ends to devices.

    @classmethod
    def create_pair(cls) -> tuple[WorkerSockets, WorkerSockets]:
        local, remote = zip(socket.socketpair(), socket.socketpair(), strict=True)
        return cls(*local), cls(*remote)

    def send_socket(self, connection: socket.socket) -> None:
        socket.send_fds(self.descriptor_socket, [b"."], [connection.fileno()])

    def receive_socket(self) -> socket.socket:
        _, (fd,), _, _ = socket.recv_fds(self.descriptor_socket, 1, 1)
        return socket.socket(fileno=fd)


@dataclass(frozen=True, slots=True)
class DeviceWorkerSpec:
    config: Config
    ring: Ring
    index: int

    kind = "device"

    @property
    def name(self) -> str:
        return f"device process {self.index}"


@dataclass(frozen=True, slots=True)
class FrontendWorkerSpec:
    config: Config
    ring: Ring
    index: int
    address: str
    http_bind: tuple[str, int] | None = None

    kind = "frontend"

    @property
    def name(self) -> str:
        return f"front end {self.index}"


WorkerSpec = DeviceWorkerSpec | FrontendWorkerSpec
ModelStateName = Literal["READY", "LOADING", "UNLOADING", "UNAVAILABLE"]


class ModelState(NamedTuple):
    name: str
    version: int | None
    state: ModelStateName
    reason: str = ""  # Safe to return to a client. With READY, why an update was rejected.


class LoadError(NamedTuple):
    name: str
    version: int | None  # None if the error applies to every version.
    message: str  # Safe to return to a client.


class RepositoryStatus(NamedTuple):
    """What a front end needs to explain why a model or version is not served."""

    started: bool = False  # Whether each model that was found at start-up has loaded or failed.
    loading: frozenset[tuple[str, int]] = frozenset()  # Names and versions.
    load_errors: tuple[LoadError, ...] = ()  # By name, then by ascending version.


# From the supervisor to any worker.
class Start(Message[None]):
    """Returns when the device is open, or the front end is listening."""


class Monitor(Message[None]):
    """Raises when the worker fails. Returns if a front end stops."""


class Ping(Message[None]):
    """Raises if the worker's device has failed."""


class AttachPeer(Message[None]):
    """Connects a device and a front end, by the next socket from `WorkerSockets`."""

    worker_id: int
    index: int


class DetachPeer(Message[None]):
    worker_id: int


class RetainSeries(Message[None]):
    active_models: frozenset[tuple[str, int | None]]


# From the supervisor to a device.
class LoadVersion(Message[bytes]):
    """Returns the result of `encode_model_info`."""

    source: ModelSource


class UnloadVersion(Message[None]):
    model_key: str


class OpenIpcHandle(Message[tuple[int, int]]):
    """Maps a CUDA IPC handle, and returns its address and size."""

    handle: bytes


class CloseIpcHandle(Message[None]):
    address: int
    size: int


# From the supervisor to a front end.
class Drain(Message[None]):
    """Makes the front end report that it is not ready, while it continues to serve."""


class Stop(Message[None]):
    """Returns when the accepted calls have finished."""


class DeactivateDevice(Message[None]):
    worker_id: int


class SetModels(Message[None]):
    encoded_infos: list[bytes]  # Results of `encode_model_info`.
    reloading_models: frozenset[str]


class SetStatus(Message[None]):
    status: RepositoryStatus


class SetMemories(Message[None]):
    memories: list[RegisteredMemory]


class FindMemoriesInUse(Message[list[int]]):
    keys: list[int]


# From a front end to the supervisor.
class RegisterMemory(Message[None]):
    name: str
    source: Any  # str | bytes, a union that msgspec does not support.
    offset: int
    size: int
    gpu: int | None


class UnregisterMemory(Message[None]):
    name: str


class UnregisterAllMemory(Message[None]):
    on_gpu: bool


class ListModelStates(Message[list[ModelState]]):
    """Returns the repository's index."""


class LoadModel(Message[None]):
    name: str


class UnloadModel(Message[None]):
    name: str


class GetStatistics(Message[dict[tuple[str, int], VersionStatistics]]):
    """Returns the totals over all processes, by model name and version."""
