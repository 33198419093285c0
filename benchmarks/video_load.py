"""Camera-like streams for the video benchmark, in several processes."""

import asyncio
import itertools
import random
import time

import grpc
import uvloop

from benchmarks.load import PROCESS_CONTEXT
from framelane_proto.v1 import vision_pb2 as pb

FRAME_RATE = 30
_UNPACED = -1
_MAX_UNPACED_FRAMES = 3  # In flight for each stream.
_CHECK_INTERVAL = 16  # Frames between the checks of the detections.


class CameraLoad:
    """Each stream repeats the packets, one in each message. At first, none waits for its timestamp.

    After the context exits, `samples` has each frame's result time and latency.
    """

    def __init__(self, address, options, packets, stream_count, process_count):
        self._paced_count = PROCESS_CONTEXT.RawValue("i", _UNPACED)
        self._started_count = PROCESS_CONTEXT.Value("i", 0)
        self._is_stopping, self._queue = PROCESS_CONTEXT.RawValue("b"), PROCESS_CONTEXT.Queue()
        self._stream_count, self.samples = stream_count, []
        header = pb.VideoRequest(options=options).SerializeToString()
        packets = [(packet.data, packet.keyframe) for packet in packets]
        state = self._paced_count, self._started_count, self._is_stopping, self._queue
        self._processes = [
            PROCESS_CONTEXT.Process(
                target=_run_process,
                args=(address, header, packets, range(index, stream_count, process_count), *state),
                daemon=True,
            )
            for index in range(process_count)
        ]

    def __enter__(self):
        for process in self._processes:
            process.start()
        while self._started_count.value < self._stream_count:
            assert all(process.is_alive() for process in self._processes), "a stream failed"
            time.sleep(0.02)
        return self

    def __exit__(self, *_):
        self._is_stopping.value = True
        for _ in self._processes:
            samples = self._queue.get(timeout=20)
            assert not isinstance(samples, str), samples
            self.samples += samples

    def pace_streams(self, count):
        """Run `count` streams in real time, and pause the others."""
        self._paced_count.value = count


def _run_process(address, header, packets, indices, paced_count, started_count, stopping, queue):
    samples, top_k = [], pb.VideoRequest.FromString(header).options.outputs.top_k

    async def send_packets(call, stream_index, send_times, result_event):
        await call.write(header)
        due_time = None
        for pts, (data, keyframe) in enumerate(itertools.cycle(packets)):
            while paced_count.value == _UNPACED and len(send_times) >= _MAX_UNPACED_FRAMES:
                result_event.clear()
                await result_event.wait()
            if paced_count.value != _UNPACED:
                due_time = (due_time or time.monotonic() + random.random() / 5) + 1 / FRAME_RATE
                await asyncio.sleep(due_time - time.monotonic())
            if stopping.value or 0 <= paced_count.value <= stream_index:
                break
            send_times[pts] = min(due_time or float("inf"), time.monotonic())
            packet = pb.VideoPacket(data=data, pts=pts, dts=pts, keyframe=keyframe)
            await call.write(pb.VideoRequest(packets=[packet]).SerializeToString())
            # The others' decoders open sooner without this stream's load.
            while not pts and started_count.value < indices.stop and not stopping.value:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        while not stopping.value:  # noqa: ASYNC110 (closing a decoder would disturb the others)
            await asyncio.sleep(0.1)
        await call.done_writing()

    async def run_stream(stream_index):
        options = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(address, options) as channel:
            call = channel.stream_stream("/framelane.v1.Vision/InferVideo")()
            send_times, result_event, counter = {}, asyncio.Event(), itertools.count()
            sender = asyncio.create_task(send_packets(call, stream_index, send_times, result_event))
            async for data in call:
                now = time.monotonic()
                for frame in pb.VideoResponse.FromString(data).frames:
                    assert frame.frame_index == frame.pts == next(counter), frame
                    assert frame.result.predictions, frame
                    if frame.pts % _CHECK_INTERVAL == 0:
                        assert len(frame.result.predictions[0].detections) == top_k, frame
                    if frame.pts == 0:
                        with started_count.get_lock():
                            started_count.value += 1
                    samples.append((now, now - send_times.pop(frame.pts)))
                result_event.set()
            await sender

    async def run_streams():
        await asyncio.gather(*map(run_stream, indices))

    try:
        uvloop.run(run_streams())
    except Exception as error:
        queue.put(repr(error))
        raise
    queue.put(samples)
