"""Runs an ensemble with cancellations, corrupt files, reloads and a frame pool that is too small.

    python -m benchmarks.ensemble_soak [--crops 1000000] [-- ARGUMENTS OF framelane serve]

Each frame has its own colour, so a crop from another frame is detected. The exit status is 1 if a
result is incorrect, if a call fails or times out, or if memory grows by 2% after the warm-up.
"""

import argparse
import itertools
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.apis import Unary
from benchmarks.load import (
    LoadConfig,
    LoadGenerator,
    get_gpu_memory_mib,
    get_host_memory_mib,
    parse_arguments,
)
from framelane import Client
from framelane_proto.inference import inference_pb2
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.ensembles import write_ensemble
from tests.support.harness import Server
from tests.support.inference_calls import create_inference_stub
from tests.support.model_directories import write_embedding_model
from tests.support.reference import encode_image
from tests.support.tiled_models import write_small_box_detector

DETECTION_COUNT, CHILD_NAMES = 12, ("tight", "padded", "wide", "widest")
CROPS_PER_FRAME = DETECTION_COUNT * len(CHILD_NAMES)
COLOURS = list(itertools.product((50, 125, 200), repeat=3))
MAX_NOISE = 20  # With a JPEG's own error, it stays under half of the distance between colours.
SAMPLE_COUNT, WINDOW_SAMPLES = 20, 5  # Windows in the middle and at the end are compared.
STEPS = (
    {"name": "objects", "model": "detector", "min_score": 0.0, "top_k": DETECTION_COUNT},
    *(
        {"name": name, "model": "embedder", "parent": "objects", "padding": index / 4}
        for index, name in enumerate(CHILD_NAMES)
    ),
)


@dataclass(frozen=True)
class ColourCheck(Unary):
    """An expected result is a frame's colour and its best score, or None for a corrupt file."""

    def check_response(self, response, expected):
        results = pb.InferResponse.FromString(response).results
        return [self._check_result(*pair) for pair in zip(results, expected, strict=True)]

    def _check_result(self, result, expected):
        if result.HasField("error"):
            return "BAD FILE" if expected is None else result.error.message
        detections = result.predictions[0].detections
        data = b"".join([each.steps[name].embedding for each in detections for name in CHILD_NAMES])
        pixels = np.frombuffer(data, np.float32).reshape(-1, 3)
        is_correct = (
            expected is not None
            and len(pixels) == 16 * CROPS_PER_FRAME
            and abs(pixels - expected[0]).max() < 37
            and abs(detections[0].score - expected[1]) < 0.002
        )
        return "OK" if is_correct else "WRONG"


def create_frame(index, size):
    """Every ninth file is progressive, and every ninth a PNG, so that each decoder has a part."""
    noise = np.random.default_rng(index).integers(-MAX_NOISE, MAX_NOISE, (12, 16, 1))
    pixels = (noise + COLOURS[index]).astype(np.uint8)
    pixels = pixels.repeat(size[1] // 12, axis=0).repeat(size[0] // 16, axis=1)
    if index % 9 == 1:
        return encode_image(pixels, "PNG")
    return encode_image(pixels, quality=90, progressive=index % 9 == 2)


def reload_models(server, root, stop_event, reloaded_names):
    """Give each model a new version in turn, until `stop_event` is set and each has had one."""
    stub, names = create_inference_stub(server), ("embedder", "detector", "ensemble")
    for version in itertools.count(2):
        for name in names:
            shutil.copytree(root / name / str(version - 1), root / name / str(version))
            stub.RepositoryModelLoad(inference_pb2.RepositoryModelLoadRequest(model_name=name))
            shutil.rmtree(root / name / str(version - 1))
            reloaded_names.append(name)
        if stop_event.wait(0.2):
            return


def run_soak(root, device, crop_count, frame_size, config, serve_arguments):
    """Return the outcomes of the frames, the number of reloads, and memory samples in MiB."""
    detector = write_small_box_detector(root / "detector" / "1") / "model.toml"
    # Without suppression, every frame has the same number of crops.
    detector.write_text(detector.read_text().replace("[detection]", "[detection]\nmax_overlap = 1"))
    write_embedding_model(root / "embedder" / "1", extra_toml="batch_sizes = [64]\nlanes = 3")
    write_ensemble(root / "ensemble" / "1", *STEPS)
    files = [create_frame(index, frame_size) for index in range(len(COLOURS))]
    # The frame pool has 256 MiB for each of --lanes.
    arguments = root, "--allow-model-control", "--lanes", 1, *serve_arguments
    with Server(*arguments, device=device) as server:
        with Client(server.address) as client:
            results = client.infer(files, "detector", min_score=0)
        expected = [(c, r.detections[0].score) for c, r in zip(COLOURS, results, strict=True)]
        gauges = {"Host": lambda: get_host_memory_mib(server.process.pid)}
        if device != "cpu":
            gauges["GPU"] = get_gpu_memory_mib
        samples, reloaded_names, stop_event = {name: [] for name in gauges}, [], threading.Event()
        with (
            LoadGenerator(server.address, files, config, expected) as load,
            ThreadPoolExecutor() as pool,
        ):
            reloads = pool.submit(reload_models, server, root, stop_event, reloaded_names)
            try:
                for number in range(1, SAMPLE_COUNT + 1):
                    while count_crops(server) < crop_count * number / SAMPLE_COUNT:
                        time.sleep(0.05)
                    for name, read_gauge in gauges.items():
                        samples[name].append(read_gauge())
            finally:
                stop_event.set()
            reloads.result()
        assert server.get_metric("framelane_queued_frames") == 0
    return load.statistics.outcomes, len(reloaded_names), samples


def count_crops(server):
    labels = {"model": "ensemble", "status": "OK"}
    return CROPS_PER_FRAME * server.get_metric("framelane_frames_total", **labels)


def create_load_config(process_count, in_flight):
    return LoadConfig(
        "ensemble",
        process_count,
        images_per_request=8,
        in_flight=in_flight,
        cancelled_fraction=0.1,
        corrupt_fraction=0.02,
        api=ColourCheck(),
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--crops", type=int, default=1_000_000)
    parser.add_argument("--processes", type=int, default=4, help="load generator processes")
    parser.add_argument("--in-flight", type=int, default=32, help="concurrent 8-image requests")
    options, serve_arguments = parse_arguments(parser)
    config, start_time = create_load_config(options.processes, options.in_flight), time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        outcomes, reload_count, samples = run_soak(
            Path(directory), options.device, options.crops, (1280, 720), config, serve_arguments
        )
    crop_count, seconds = outcomes["OK"] * CROPS_PER_FRAME, time.monotonic() - start_time
    print(f"{crop_count} crops and {reload_count} reloads in {seconds:.0f} s")
    print("Frames:", dict(outcomes))
    has_failed = set(outcomes) != {"OK", "BAD FILE", "CANCELLED"}
    for name, mib in samples.items():
        initial, final = (
            median(mib[WINDOW_SAMPLES:][:WINDOW_SAMPLES]),
            median(mib[-WINDOW_SAMPLES:]),
        )
        print(f"{name}: {initial:.0f} MiB after warm-up, {final:.0f} at the end:", *map(round, mib))
        has_failed |= final >= 1.02 * initial
    return has_failed


if __name__ == "__main__":
    sys.exit(int(main()))
