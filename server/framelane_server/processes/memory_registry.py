"""The supervisor's registry of clients' shared memory, which it replicates to each front end."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from framelane_server.common.descriptors import raise_if_descriptor_shortage
from framelane_server.common.errors import (
    AlreadyExistsError,
    FramelaneError,
    InUseError,
    InvalidInputError,
    OverloadedError,
    UnavailableError,
    quote_text,
)
from framelane_server.ipc import control_messages as messages
from framelane_server.ipc.shared_memory import RegisteredMemory, create_unknown_memory_error
from framelane_server.processes.manager import ProcessManager, WorkerHandle

log = logging.getLogger(__name__)

_MAX_REGISTRATIONS = 512
_MAX_NAME_LENGTH = 256
_SHM_DIRECTORY = Path("/dev/shm")


class _IpcMapping(NamedTuple):
    """GPU memory that a device process has mapped."""

    device: WorkerHandle
    handle: bytes
    address: int
    size: int


class _Registration(NamedTuple):
    memory: RegisteredMemory
    resource: int | _IpcMapping | None  # A file descriptor for system memory. None if it is lost.

    async def check_bounds(self, total_size: int) -> _Registration:
        """Returns this registration, or closes it and raises if it exceeds `total_size`."""
        offset, size = self.memory.offset, self.memory.size
        if not 0 <= offset < offset + size <= total_size:
            await self.close()
            raise InvalidInputError(
                f"cannot register {size} bytes at offset {offset}: the total size is {total_size}"
            )
        return self

    async def close(self) -> None:
        if isinstance(self.resource, int):
            os.close(self.resource)
        elif mapping := self.resource:
            message = messages.CloseIpcHandle(mapping.address, mapping.size)
            with contextlib.suppress(UnavailableError):  # The mapping ended with its process.
                await mapping.device.channel.call(message)


class MemoryRegistry:
    def __init__(self, manager: ProcessManager, gpus: Sequence[int | None]) -> None:
        self._manager, self._gpus = manager, gpus
        self._entries: dict[str, _Registration] = {}
        self._keys = itertools.count()
        self._lock = asyncio.Lock()

    async def register_memory(
        self, name: str, source: str | bytes, offset: int, size: int, gpu: int | None
    ) -> None:
        """`source` is a key for `shm_open`, or a CUDA IPC handle for memory on `gpu`."""
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise InvalidInputError(
                f"name must have 1 to {_MAX_NAME_LENGTH} characters, got {len(name)}"
            )
        async with self._lock:
            if name in self._entries and not self._entries[name].memory.is_lost:
                raise AlreadyExistsError(f"the memory {quote_text(name)} is already registered")
            if name not in self._entries and len(self._entries) >= _MAX_REGISTRATIONS:
                raise OverloadedError(f"the limit of {_MAX_REGISTRATIONS} registrations is reached")
            memory = RegisteredMemory(next(self._keys), name, offset, size, start=offset)
            if isinstance(source, str):
                self._entries[name] = await _open_system_memory(memory, source)
            else:
                self._entries[name] = await self._open_gpu_memory(memory, source, gpu)
            await self._publish_memories()

    async def unregister_memory(self, name: str) -> None:
        async with self._lock:
            if name not in self._entries:
                raise create_unknown_memory_error(name)
            await self._remove_memories([self._entries[name].memory])

    async def unregister_all_memory(self, on_gpu: bool) -> None:
        async with self._lock:
            await self._remove_memories(
                [memory for memory, _ in self._entries.values() if (memory.path is None) == on_gpu]
            )

    async def restore_mappings(self, device: WorkerHandle) -> None:
        """Maps into a restarted `device` the memory that its predecessor had mapped."""
        async with self._lock:
            for name, (memory, old) in self._entries.items():
                if isinstance(old, _IpcMapping) and old.device.spec.index == device.spec.index:
                    memory = memory._replace(key=next(self._keys))
                    try:
                        mapping = await _map_handle(device, old.handle)
                        self._entries[name] = await _register_mapping(memory, mapping)
                    except InvalidInputError as error:
                        log.warning("The memory %s is lost: %s", quote_text(name), error)
                        self._entries[name] = _Registration(memory._replace(is_lost=True), None)
            if any(entry.memory.path is None for entry in self._entries.values()):
                await self._publish_memories()

    async def _open_gpu_memory(
        self, memory: RegisteredMemory, handle: bytes, gpu: int | None
    ) -> _Registration:
        """Tries each GPU if `gpu` is None, because a device rejects another GPU's memory."""
        if gpu is not None and gpu not in self._gpus and None not in self._gpus:
            raise InvalidInputError(f"the server does not use GPU {gpu}")
        descending = sorted(self._manager.active_devices, key=lambda device: -device.spec.index)
        first_device_by_gpu = {device.spec.config.gpu: device for device in descending}
        candidates = [gpu] if gpu is not None and gpu in self._gpus else dict.fromkeys(self._gpus)
        errors: list[FramelaneError] = []
        for candidate in candidates:
            if candidate not in first_device_by_gpu:
                errors.append(UnavailableError("the device is starting; retry"))
                continue
            try:
                mapping = await _map_handle(first_device_by_gpu[candidate], handle)
            except InvalidInputError as error:
                errors.insert(0, error)
            else:
                return await _register_mapping(memory, mapping)
        raise errors[-1]

    async def _remove_memories(self, memories: Sequence[RegisteredMemory]) -> None:
        names = {memory.key: memory.name for memory in memories}
        for keys in await self._manager.call_frontends(messages.FindMemoriesInUse(list(names))):
            if keys:
                raise InUseError(f"frames are still using the memory {quote_text(names[keys[0]])}")
        removed = [self._entries.pop(name) for name in names.values()]
        await self._publish_memories()  # Waits for any call that has started since the check.
        for entry in removed:
            await entry.close()

    async def _publish_memories(self) -> None:
        memories = [entry.memory for entry in self._entries.values()]
        await self._manager.broadcast_state(messages.SetMemories(memories))


async def _open_system_memory(memory: RegisteredMemory, key: str) -> _Registration:
    # A key is one file name and symbolic links are not followed, so nothing outside /dev/shm can be
    # opened. That includes the ring, which has no name.
    if not re.fullmatch(r"/?[^/\0]{1,255}", key):
        raise InvalidInputError(f"{quote_text(key)} is not a shared memory key")
    try:
        fd = os.open(_SHM_DIRECTORY / key.lstrip("/"), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise_if_descriptor_shortage(error)
        raise InvalidInputError(
            f"cannot open the shared memory {quote_text(key)}: {error.strerror}"
        ) from error
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        os.close(fd)
        raise InvalidInputError(f"{quote_text(key)} is not shared memory")
    memory = memory._replace(shm_key=key, path=f"/proc/{os.getpid()}/fd/{fd}")
    return await _Registration(memory, fd).check_bounds(status.st_size)


async def _map_handle(device: WorkerHandle, handle: bytes) -> _IpcMapping:
    return _IpcMapping(device, handle, *await device.channel.call(messages.OpenIpcHandle(handle)))


async def _register_mapping(memory: RegisteredMemory, mapping: _IpcMapping) -> _Registration:
    start, device = mapping.address + memory.offset, mapping.device
    gpu = device.spec.config.gpu or 0
    memory = memory._replace(start=start, gpu=gpu, device_worker_id=device.worker_id)
    return await _Registration(memory, mapping).check_bounds(mapping.size)
