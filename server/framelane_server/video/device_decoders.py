"""What a device's video streams share: threads, the memory limit and the decoder choice."""

from __future__ import annotations

import asyncio
import functools
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from framelane_server.common.concurrency import report_failure
from framelane_server.common.config import MIB, Config
from framelane_server.common.hardware import count_usable_cores, get_memory_bytes
from framelane_server.video.memory import FrameBuffers, FrameMemory, HostFrameMemory, MemoryBudget
from framelane_server.video.packets import VideoSettings

if TYPE_CHECKING:
    from framelane_server.video.stream_decoder import DecoderFactory, FrameCallback, StreamDecoder

log = logging.getLogger(__name__)

type _WorkQueue = queue.SimpleQueue[Callable[[], None]]

_NVDEC_THREAD_COUNT = 16  # They mostly wait for NVDEC's engines, of which a GPU has up to seven.


class DeviceDecoders:
    def __init__(self, config: Config, loop: asyncio.AbstractEventLoop) -> None:
        """Blocks, because it loads the libraries that a server without video never needs."""
        from framelane_server.video.stream_decoder import StreamDecoder

        self._config, self._loop, self._decoder_type = config, loop, StreamDecoder
        # Streams on NVDEC have their own threads, so that they never wait behind slower work.
        self._cpu_work: _WorkQueue = queue.SimpleQueue()
        self._nvdec_work: _WorkQueue = queue.SimpleQueue()
        self._callbacks: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._is_loop_notified = False
        self._memory: FrameMemory = HostFrameMemory()
        self._hardware_factories: dict[str, DecoderFactory] = {}  # By codec.
        self._bind_thread: Callable[[], None] = lambda: None
        max_bytes = get_memory_bytes() // 4
        if config.gpu is not None:
            max_bytes = min(2 * max_bytes, self._attach_gpu(config.gpu) // 2)
        self.budget = MemoryBudget(config.max_video_mib * MIB or max_bytes)
        queues = [self._cpu_work] * max(2, count_usable_cores())
        queues += [self._nvdec_work] * (_NVDEC_THREAD_COUNT if self._hardware_factories else 0)
        for work in queues:
            threading.Thread(
                target=self._run_thread, args=[work], name="video", daemon=True
            ).start()

    def create_decoder(self, settings: VideoSettings, on_frame: FrameCallback) -> StreamDecoder:
        buffers = FrameBuffers(self._memory, self.budget)
        factory = self._hardware_factories.get(settings.codec)
        max_pixels = self._config.max_video_pixels
        return self._decoder_type(settings, max_pixels, buffers, factory, on_frame)

    def run_in_thread(self, function: Callable[[], None], uses_nvdec: bool = False) -> None:
        (self._nvdec_work if uses_nvdec else self._cpu_work).put(function)

    def call_on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        """Like `call_soon_threadsafe`, with one system call for all that are pending."""
        self._callbacks.append((function, arguments))
        if not self._is_loop_notified:
            self._is_loop_notified = True
            self._loop.call_soon_threadsafe(self._run_callbacks)

    def _run_callbacks(self) -> None:
        self._is_loop_notified = False
        try:
            for _ in range(len(self._callbacks)):
                function, arguments = self._callbacks.popleft()
                function(*arguments)
        except Exception as error:
            report_failure("Scheduling video frames", error)

    def _run_thread(self, work: _WorkQueue) -> None:
        self._bind_thread()
        while True:
            work.get()()

    def _attach_gpu(self, index: int) -> int:
        """Selects the GPU's memory and decoders, and returns its size in bytes."""
        from framelane_server.cuda import nvcuvid
        from framelane_server.cuda.device import bind_device, runtime
        from framelane_server.video.gpu_memory import GpuFrameMemory
        from framelane_server.video.nvdec import NvdecDecoder

        self._bind_thread = functools.partial(bind_device, index)
        self._bind_thread()
        self._memory = memory = GpuFrameMemory()
        try:
            if self._config.video_decoder == "nvdec":
                factory = functools.partial(NvdecDecoder, library=nvcuvid.Library(), memory=memory)
                self._hardware_factories = dict.fromkeys(nvcuvid.CODEC_IDS, factory)
        except OSError as error:
            log.warning(
                "Video is decoded on the CPU, because NVDEC is unavailable: %s. "
                "A container needs `video` in NVIDIA_DRIVER_CAPABILITIES",
                error,
            )
        return int(runtime.memGetInfo()[1])
