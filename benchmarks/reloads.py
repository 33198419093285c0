"""Reloads a model repeatedly under load, verifies every result, and tracks memory use.

    python -m benchmarks.reloads [MODEL [MODEL]] [--device cuda] [--reloads 50] [--sighup]

The versions alternate between two classifier directories, by default tiny ones. The exit status is
1 if a request fails, a result does not match the version that it reports, or memory grows.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from benchmarks.load import get_gpu_memory_mib
from framelane import Client
from framelane.flags import create_integer_parser
from framelane_proto.inference import inference_pb2
from tests.support.background_load import BackgroundLoad
from tests.support.harness import Server, wait_until
from tests.support.inference_calls import create_inference_stub
from tests.support.model_directories import write_tiny_resnet
from tests.support.reference import create_test_image, encode_image

IMAGES = [encode_image(create_test_image(320, 240))] * 4
WARMUP_RELOADS = 6  # These build the engines and start the loader's threads.
RELOADS_PER_SAMPLE = 10
MAX_GROWTH_FRACTION, MAX_GROWTH_MIB = 0.02, 16


class Reloader:
    """Publishes successive versions in `directory`, alternating between two `models`."""

    def __init__(self, directory, models):
        self.directory, self._models = directory, models
        self.version, self._expected_logits = 0, {}
        directory.mkdir()
        self._add_version()

    def reload_model(self, server, stub, use_sighup):
        self._add_version()
        if use_sighup:
            server.process.send_signal(signal.SIGHUP)
            server.wait_for_log(f"Serving version {self.version} of net")
        else:
            stub.RepositoryModelLoad(inference_pb2.RepositoryModelLoadRequest(model_name="net"))
        (self.directory / str(self.version - 1)).unlink()

    def record_expected_logits(self, client):
        (result,) = client.infer(IMAGES[:1], "net", logits=True)
        assert result.version == self.version
        if self._expected_logits:
            assert not self._matches_version(result, self.version + 1), "the two models must differ"
        self._expected_logits[self.version % 2] = result.logits

    def is_correct(self, result):
        return self._matches_version(result, result.version)

    def _matches_version(self, result, version):
        actual, expected = result.logits, self._expected_logits[version % 2]
        tolerance = 0.02 * np.abs(expected).max()  # Each batch size has a separate engine.
        return actual.shape == expected.shape and abs(actual - expected).max() < tolerance

    def _add_version(self):
        self.version += 1
        (self.directory / str(self.version)).symlink_to(self._models[self.version % 2].resolve())


def sample_memory(server, device, label):
    """Print and return MiB of GPU memory and private host memory (without libraries and rings)."""
    time.sleep(0.5)
    infos = [p.memory_info() for p in (psutil.Process(server.process.pid), *server.get_children())]
    private_mib = [(info.rss - info.shared) >> 20 for info in infos]
    usage = {"host": sum(private_mib)}
    if device.startswith("cuda"):
        usage["GPU"] = round(get_gpu_memory_mib())
    print(f"{label:>12}: {usage} MiB; supervisor, device and front ends {private_mib}", flush=True)
    return usage


def run_reloads(server, reloader, options):
    """Return the exit status."""
    stub = create_inference_stub(server)

    def reload_under_load(count):
        load = BackgroundLoad(server.address, IMAGES, "net", reloader.is_correct, logits=True)
        with load:
            for _ in range(count):
                reloader.reload_model(server, stub, options.sighup)
                wait_until(lambda: reloader.version in load.versions)
        return load

    with Client(server.address) as client:
        reloader.record_expected_logits(client)
        reloader.reload_model(server, stub, options.sighup)
        reloader.record_expected_logits(client)
    reload_under_load(WARMUP_RELOADS)
    initial_usage = final_usage = sample_memory(server, options.device, "warm")
    counts, latencies = Counter(), []
    for completed_count in range(0, options.reloads, RELOADS_PER_SAMPLE):
        count = min(RELOADS_PER_SAMPLE, options.reloads - completed_count)
        load = reload_under_load(count)
        counts, latencies = counts + load.counts, latencies + load.latencies
        final_usage = sample_memory(server, options.device, f"{completed_count + count} reloads")
    stub.RepositoryModelUnload(inference_pb2.RepositoryModelUnloadRequest(model_name="net"))
    sample_memory(server, options.device, "unloaded")

    percentiles = (f"p{p} {1000 * np.percentile(latencies, p):.1f}" for p in (50, 99, 100))
    print(f"Images: {dict(counts)}. Latency in ms: {', '.join(percentiles)}")
    has_grown = any(
        final_usage[name] - mib > max(MAX_GROWTH_MIB, MAX_GROWTH_FRACTION * mib)
        for name, mib in initial_usage.items()
    )
    return int(has_grown or set(counts) != {"correct"})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--reloads",
        type=create_integer_parser(2, 10_000),
        default=50,
        help="an even number, so that the run ends on the model that it started with",
    )
    parser.add_argument("--sighup", action="store_true", help="rescan instead of loading by name")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        tiny = [write_tiny_resnet(Path(directory, f"tiny-{seed}"), seed) for seed in range(2)]
        reloader = Reloader(Path(directory, "net"), [*options.models, *tiny])
        flags = "--allow-model-control", "--frontends", 2
        with Server(reloader.directory, *flags, device=options.device) as server:
            return run_reloads(server, reloader, options)


if __name__ == "__main__":
    sys.exit(main())
