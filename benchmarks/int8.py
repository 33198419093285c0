"""Compares the top-1 accuracy and throughput of INT8 and FP32 on the CPU, with and without gRPC.

    framelane build MODEL --device cpu --calibration-images OTHER_PHOTOS --output INT8
    python -m benchmarks.int8 MODEL INT8 PHOTOS

PHOTOS contains expected.tsv, with the columns file and true_class. The models alternate every few
batches, because a shared machine's speed drifts, and every pass over the photos is scored. The exit
status is 1 if INT8 loses more than one percentage point, or is less than twice as fast.
"""

import argparse
import csv
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from framelane import Client
from framelane_server.backends.cpu.backend import prepare_cpu_graph
from framelane_server.backends.cpu.network import OpenVinoNetwork
from framelane_server.backends.preprocess import preprocess_image
from framelane_server.common.config import Config
from framelane_server.frames.file_decoder import FileDecoder
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from tests.support.harness import Server

BATCH_SIZE = 8
CHUNK_SIZE = 5 * BATCH_SIZE  # Images that one model classifies before the other runs.


def compare_precisions(title, classifiers, process, labels, pass_count):
    """Print a table, and return whether INT8 meets its targets.

    `classifiers` maps each precision to a function from a slice of the photos to their classes.
    The CPU time is that of `process`.
    """

    def read_clocks():
        return np.array([time.perf_counter(), sum(process.cpu_times()[:2])])

    passes = {name: [] for name in classifiers}
    for _ in range(1 + pass_count):  # The first pass is a warm-up.
        elapsed = {name: np.zeros(2) for name in classifiers}
        classes = {name: np.empty_like(labels) for name in classifiers}
        for start in range(0, len(labels), CHUNK_SIZE):
            for name, classify_chunk in classifiers.items():
                chunk, start_times = slice(start, start + CHUNK_SIZE), read_clocks()
                classes[name][chunk] = classify_chunk(chunk)
                elapsed[name] += read_clocks() - start_times
        for name, (seconds, cpu_seconds) in elapsed.items():
            top_1 = 100 * np.mean(classes[name] == labels)
            passes[name].append((len(labels) / seconds, 1000 * cpu_seconds / len(labels), top_1))
    print(f"\n{title:<20}{'Images/s':>10}{'CPU ms':>10}{'Top-1 %':>10}")
    summaries = {}
    for name, (_, *timed_passes) in passes.items():
        rates, cpu_times, accuracies = zip(*timed_passes, strict=True)
        summaries[name] = statistics.median(rates), statistics.median(cpu_times), min(accuracies)
        print(f"{name:<20}" + "".join(f"{value:>10.1f}" for value in summaries[name]))
    (rate, cpu_ms, top_1), (int8_rate, int8_cpu_ms, int8_top_1) = summaries.values()
    print(
        f"{'INT8 gains':<20}{int8_rate / rate:>9.2f}x{cpu_ms / int8_cpu_ms:>9.2f}x"
        f"{int8_top_1 - top_1:>+10.1f}"
    )
    print(f"Top-1 agreement: {np.mean(classes['fp32'] == classes['int8']):.1%}")
    return int8_rate >= 2 * rate and round(top_1 - int8_top_1, 6) <= 1


def create_local_classifier(location, files):
    """Preprocess `files`, and return a classifier that runs only the network."""
    model = load_model(parse_source(location))
    decoder = FileDecoder(Config().max_pixels)
    rows = [preprocess_image(model.info, decoder.decode(memoryview(file)))[0] for file in files]
    inputs = np.concatenate(rows)
    request = OpenVinoNetwork(location, prepare_cpu_graph(model)).create_infer_request()

    def classify_chunk(chunk):
        batches = np.split(inputs[chunk], range(BATCH_SIZE, len(inputs[chunk]), BATCH_SIZE))
        return np.concatenate([request.run([batch])[0].argmax(axis=1) for batch in batches])

    return classify_chunk


def create_remote_classifier(client, model, files):
    return lambda chunk: [result.classes[0].index for result in client.infer(files[chunk], model)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("int8")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="timed passes over the photos")
    options = parser.parse_args()
    with (options.photos / "expected.tsv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    files = [(options.photos / row["file"]).read_bytes() for row in rows]
    labels = np.array([int(row["true_class"]) for row in rows])
    models = {"fp32": options.model, "int8": options.int8}

    local = {name: create_local_classifier(location, files) for name, location in models.items()}
    passed = compare_precisions("Network only", local, psutil.Process(), labels, options.rounds)

    with Server(*map("=".join, models.items())) as server, Client(server.address) as client:
        remote = {name: create_remote_classifier(client, name, files) for name in models}
        process = psutil.Process(server.process.pid)
        passed &= compare_precisions("JPEG through gRPC", remote, process, labels, options.rounds)
    return not passed


if __name__ == "__main__":
    sys.exit(main())
