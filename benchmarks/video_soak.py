"""Tracks the server's memory while video streams open and close, some corrupt or abandoned.

    python -m benchmarks.video_soak [--streams 2000] [-- ARGUMENTS OF framelane serve]

Fails if an intact stream's results change, or if host or GPU memory grows by 2% after the warm-up.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

from benchmarks.load import get_gpu_memory_mib, get_host_memory_mib, parse_arguments
from benchmarks.soak import report_growth
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.harness import Server, wait_until
from tests.support.model_directories import write_echo_model
from tests.support.video_clips import (
    create_pictures,
    mutate_packets,
    read_packets,
    send_packets,
    write_clip,
)

SAMPLE_COUNT, WARMUP_SAMPLES, WINDOW_SAMPLES = 20, 4, 4
CONCURRENT_STREAMS = 8
FORMATS = {"a.ts": "h264", "b.mp4": "h264", "c.ts": "hevc", "d.webm": "vp9", "e.mp4": "av1"}


def get_logits(stub, options, packets):
    frames = send_packets(stub, options, packets, outputs={"logits": True})
    return np.array([np.frombuffer(each.result.predictions[0].logits, "f4") for each in frames])


def run_stream(stub, clips, seed):
    """Return the kind of stream, and its outcome."""
    rng = random.Random(seed)
    options, packets, expected = rng.choice(clips)
    kind = rng.choice(["intact", "intact", "corrupt", "abandoned"])
    try:
        if kind == "intact":
            is_equal = np.allclose(get_logits(stub, options, packets), expected, atol=0.5)
            return kind, "OK" if is_equal else "WRONG"
        if kind == "corrupt":
            send_packets(stub, options, list(mutate_packets(packets, rng)))
        else:
            call = stub.InferVideo(iter([pb.VideoRequest(options=options, packets=packets * 20)]))
            time.sleep(rng.random() / 20)
            call.cancel()
    except grpc.RpcError as error:
        is_expected = kind == "corrupt" and error.code() == grpc.StatusCode.INVALID_ARGUMENT
        return kind, "REJECTED" if is_expected else error.code().name
    return kind, "OK"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--device", default="cuda")
    options, serve_arguments = parse_arguments(parser)
    with tempfile.TemporaryDirectory() as directory:
        clips = [
            read_packets(write_clip(Path(directory, name), create_pictures(12), codec, b_frames=2))
            for name, codec in FORMATS.items()
        ]
        settings = {"width": 48, "height": 32, "extra_toml": "batch_sizes = [16]"}
        model = write_echo_model(Path(directory, "echo"), **settings)
        server = Server(model, "--video-decoder", "nvdec", *serve_arguments, device=options.device)
        with server, ThreadPoolExecutor(CONCURRENT_STREAMS) as executor:
            stub = server.create_vision_stub()
            clips = [(*clip, get_logits(stub, *clip)) for clip in clips]
            gauges = {"Host": lambda: get_host_memory_mib(server.process.pid)}
            if options.device != "cpu":
                gauges["GPU"] = get_gpu_memory_mib
            samples, outcomes, start = {name: [] for name in gauges}, Counter(), time.monotonic()
            for seeds in np.array_split(range(options.streams), SAMPLE_COUNT):
                outcomes.update(executor.map(lambda s: run_stream(stub, clips, s), seeds.tolist()))
                wait_until(lambda: not server.get_metric("framelane_video_streams"))
                for name, read_gauge in gauges.items():
                    samples[name].append(read_gauge())
            failed = bool(server.get_metric("framelane_video_memory_bytes"))
            failed |= bool(server.get_metric("framelane_restarts_total"))
    print(f"{options.streams} streams in {time.monotonic() - start:.0f} s:", dict(outcomes))
    failed |= not {outcome for _, outcome in outcomes} <= {"OK", "REJECTED"}
    return report_growth(samples, WARMUP_SAMPLES, WINDOW_SAMPLES) or failed


if __name__ == "__main__":
    sys.exit(int(main()))
