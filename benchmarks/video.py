"""Measures 1080p30 streams through a detector, the tracker and a classifier on the crops.

    python -m benchmarks.video CLIP DETECTOR CLASSIFIER [-- ARGUMENTS OF framelane serve]

Two seconds of CLIP are encoded at 5 Mbit/s, without B-frames. The ceiling is the lower of NVDEC
alone and the two engines alone. Latency is from a packet's timestamp to its result.
"""

import argparse
import functools
import io
import itertools
import math
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from benchmarks.compare.timing import measure_threaded_rate
from benchmarks.load import PROCESS_CONTEXT, parse_arguments
from benchmarks.video_load import FRAME_RATE, CameraLoad
from framelane import Client
from framelane_server.common.config import get_default_cache_dir
from tests.support.ensembles import write_ensemble
from tests.support.harness import Server, wait_until
from tests.support.video_clips import read_packets

ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "bf": "0"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": "bframes=0:log-level=none"}),
}
CEILING_SECONDS = 0.5
CEILING_STREAM_COUNT = 14  # Two for each engine of the GPUs that have the most.
LOAD_FRACTION = 0.8


def encode_clip(source, codec):
    """Return the path of the 1080p clip, which is cached."""
    path = get_default_cache_dir() / "benchmarks" / f"{Path(source).stem}-1080p-{codec}.mp4"
    if path.exists():
        return path
    buffer, (encoder, options) = io.BytesIO(), ENCODERS[codec]
    with av.open(source) as clip, av.open(buffer, "w", "mp4") as output:
        stream = output.add_stream(encoder, FRAME_RATE, options)
        context = stream.codec_context
        context.width, context.height, context.bit_rate = 1920, 1080, 5_000_000
        context.gop_size, start = FRAME_RATE, clip.streams.video[0].frames // 6
        for index, frame in enumerate(itertools.islice(clip.decode(video=0), start, start + 60)):
            frame = frame.reformat(1920, 1080, "yuv420p")
            frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, FRAME_RATE), 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(buffer.getvalue())
    return path


def repeat_clip(path, count):
    """Return an MP4 file object that has the clip `count` times."""
    buffer = io.BytesIO()
    with av.open(path) as clip, av.open(buffer, "w", "mp4") as output:
        stream = output.add_stream_from_template(clip.streams.video[0])
        packets = [(bytes(each), each.is_keyframe) for each in clip.demux() if each.size]
        for index, (data, is_keyframe) in enumerate(packets * count):
            packet = av.Packet(data)
            packet.stream, packet.time_base = stream, Fraction(1, FRAME_RATE)
            packet.pts, packet.dts, packet.duration, packet.is_keyframe = (
                index,
                index,
                1,
                is_keyframe,
            )
            output.mux(packet)
    buffer.seek(0)
    return buffer


def measure_decoder_rates(path, codec):
    """Return NVDEC's frames per second for one stream and for many. No frame is copied."""
    from framelane_server.cuda.device import bind_device
    from framelane_server.cuda.nvcuvid import Library
    from framelane_server.video.base import DecoderContext
    from framelane_server.video.bitstream import PacketParser
    from framelane_server.video.gpu_memory import GpuFrameMemory
    from framelane_server.video.memory import FrameBuffers, MemoryBudget
    from framelane_server.video.nvdec import NvdecDecoder
    from framelane_server.video.packets import VideoSettings

    bind_device(0)
    (options, messages), memory = read_packets(path), GpuFrameMemory()
    parser = PacketParser(codec, options.codec_data)
    packets = [parser.parse_packet(each.data, each.keyframe)[0].data for each in messages]
    validity = set()

    def decode_packets(decoder, remaining):
        bind_device(0)
        for data in itertools.islice(remaining, 10):
            decoder.decode_packet(data, 0, False)
        return 10

    buffers = FrameBuffers(memory, MemoryBudget(2**62))
    context = DecoderContext(VideoSettings(codec), 2**26, buffers, lambda _, v, __: validity.add(v))
    decoders = [NvdecDecoder(context, Library(), memory) for _ in range(CEILING_STREAM_COUNT)]
    steps = [functools.partial(decode_packets, each, itertools.cycle(packets)) for each in decoders]
    for step in steps:
        step()
    rates = [measure_threaded_rate(each, CEILING_SECONDS) for each in (steps[:1], steps)]
    assert validity == {True}
    for decoder in decoders:
        decoder.close()
    return rates


def preload_engines(models):
    import framelane_server.cuda  # noqa: F401 (it sets environment variables that CUDA reads)
    from benchmarks.compare.cuda import preload_pipeline

    for model in models:
        preload_pipeline(model)


def measure_engine_rates(models):
    from benchmarks.compare.cuda import measure_engine_rate

    return [measure_engine_rate(model, CEILING_SECONDS) for model in models]


def read_counters(server):
    """Return the time, the frames and crops that have run, and each process's CPU seconds."""
    sizes = (
        server.get_metric("framelane_batch_size_sum", model=m) for m in ("detector", "classifier")
    )
    children = server.get_children()
    cpu_seconds = [sum(children[0].threads()[0][1:]), *(sum(c.cpu_times()[:2]) for c in children)]
    return np.array([time.monotonic(), *sizes, *cpu_seconds])


def measure_streams(server, options, codec, path, engine_rates, decoder_rate):
    header, packets = read_packets(path)
    header.model, header.track = "ensemble", True
    header.time_base_numerator, header.time_base_denominator = 1, FRAME_RATE
    header.outputs.top_k, header.outputs.min_score = options.crops, 0
    stream_count = options.streams or math.ceil(LOAD_FRACTION * decoder_rate / FRAME_RATE)
    start = time.monotonic()
    with CameraLoad(server.address, header, packets, stream_count, options.processes) as load:
        print(f"{codec}: opened {stream_count} streams in {time.monotonic() - start:.1f} s")
        time.sleep(0.7)
        initial = read_counters(server)
        time.sleep(options.seconds)
        seconds, frame_count, crop_count, *cpu_seconds = read_counters(server) - initial
        rate, crops = frame_count / seconds, crop_count / frame_count
        engine_rate = 1 / (1 / engine_rates[0] + crops / engine_rates[1])
        print(
            f"{codec}: {rate:.0f} frames/s, or {rate / FRAME_RATE:.0f} streams, with {crops:.2f} "
            f"crops a frame: {rate / min(decoder_rate, engine_rate):.0%} of the ceiling (decoder "
            f"{decoder_rate:.0f}, engines {engine_rate:.0f}). CPU of the device's event loop, "
            "and of each process:",
            *(f"{each / seconds:.0%}" for each in cpu_seconds),
            flush=True,
        )
        paced_count = min(stream_count, max(1, round(LOAD_FRACTION * rate / FRAME_RATE)))
        load.pace_streams(paced_count)
        time.sleep(0.5)  # The queues drain.
        start = time.monotonic()
        time.sleep(options.seconds)
        end = time.monotonic()
    latencies = [
        1000 * latency for result_time, latency in load.samples if start < result_time < end
    ]
    median, p99 = np.percentile(latencies, (50, 99))
    print(
        f"{codec}: {paced_count} streams in real time, {len(latencies) / (end - start):.0f} "
        f"frames/s: median {median:.0f} ms, p99 {p99:.0f} ms",
        flush=True,
    )


def measure_file(server, options, codec, path, decoder_rate):
    file = repeat_clip(path, math.ceil(options.seconds * decoder_rate / 100))
    with Client(server.address) as client:
        results = client.infer_video(file, "ensemble", track=True, top_k=options.crops, min_score=0)
        times = [time.monotonic() for result in results if result.error is None]
    assert len(times) % 60 == 0
    rate = (len(times) - 31) / (times[-1] - times[30])
    print(
        f"{codec}: one file, {rate:.0f} frames/s: {rate / decoder_rate:.0%} of one decoder's "
        f"{decoder_rate:.0f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("clip", "detector", "classifier"):
        parser.add_argument(name)
    parser.add_argument("--codecs", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--crops", type=int, default=5, help="detections in each frame")
    parser.add_argument("--reuse-seconds", type=float, default=1, help="of the classifier")
    parser.add_argument("--streams", type=int, help="by default, 80%% of the decoder's ceiling")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--processes", type=int, default=6, help="load generator processes")
    options, serve_arguments = parse_arguments(parser)
    paths = {codec: encode_clip(options.clip, codec) for codec in options.codecs}
    models = options.detector, options.classifier
    pool = PROCESS_CONTEXT.Pool(1, preload_engines, (models,))
    kind = {"parent": "objects", "top_k": 1, "reuse_seconds": options.reuse_seconds}
    steps = {"name": "objects", "model": "detector"}, {"name": "kind", "model": "classifier"} | kind
    with tempfile.TemporaryDirectory() as directory:
        ensemble = write_ensemble(Path(directory, "ensemble"), *steps)
        arguments = f"detector={options.detector}", f"classifier={options.classifier}", ensemble
        arguments += "--video-decoder", "nvdec", *serve_arguments
        with Server(*arguments, device="cuda") as server, pool:
            server.wait_for_warmup()
            engine_rates = pool.apply(measure_engine_rates, (models,))
            print("Engines: detector {:.0f}, classifier {:.0f} images/s".format(*engine_rates))
            for codec, path in paths.items():
                wait_until(lambda: not server.get_metric("framelane_video_streams"))
                single_rate, total_rate = pool.apply(measure_decoder_rates, (path, codec))
                measure_file(server, options, codec, path, single_rate)
                measure_streams(server, options, codec, path, engine_rates, total_rate)
            assert not server.get_metric("framelane_decoded_video_frames_total", decoder="ffmpeg")


if __name__ == "__main__":
    main()
