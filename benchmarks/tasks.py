"""Times models of any task through gRPC, each beside its engine alone, on COCO's photos.

    python -m benchmarks.tasks OUT segformer=hf://OWNER/NAME depth=models/depth-anything

One server has all the models. A zero-shot model gets 80 candidate labels in each request. Every
result is compared with the idle server's. Writes results.md to the directory OUT.
"""

import argparse
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np

from benchmarks.apis import Unary, contains_prediction
from benchmarks.compare import ceilings, rows
from benchmarks.compare.bench import BenchmarkSession
from benchmarks.load import read_photos
from framelane import Client
from framelane_proto.v1 import vision_pb2 as pb

_LABELS = tuple(f"object {index}" for index in range(80))
_SAMPLE_COUNT = 64  # Of a tensor's values.
_RELATIVE_TOLERANCE = 0.05  # Engines for different batch sizes round differently.


@dataclass(frozen=True)
class TaskApi(Unary):
    """The native API's unary method, with checks for maps and tensors."""

    candidate_labels: tuple[str, ...] = ()

    def build_request(self, images, model):
        options = pb.InferRequest(outputs={"candidate_labels": self.candidate_labels})
        return options.SerializeToString() + super().build_request(images, model)

    def fetch_expected_results(self, address, images, model):
        with self.open_channel(address, grpc) as channel:
            infer = channel.unary_unary(self.path, None, pb.InferResponse.FromString)
            results = infer(self.build_request(images, model), timeout=60).results
        assert not any(result.HasField("error") for result in results), results[0].error
        return [_summarise_prediction(result.predictions[0]) for result in results]

    def check_response(self, response, expected):
        results = pb.InferResponse.FromString(response).results
        return [_check_result(*pair) for pair in zip(results, expected, strict=True)]


def _summarise_prediction(prediction):
    """Return the shapes, a sample of the values, and each class's (index, score)."""
    tensors = [prediction.depth] if prediction.HasField("depth") else prediction.tensors
    shapes = [(prediction.segmentation.height, prediction.segmentation.width)]
    shapes += [tuple(tensor.shape) for tensor in tensors]
    values = np.frombuffer(tensors[0].data if tensors else prediction.embedding, "<f4")
    classes = [(each.index, each.score) for each in prediction.classes[:5]]
    return shapes, values[:: 1 + len(values) // _SAMPLE_COUNT].copy(), classes


def _check_result(result, expected):
    if result.HasField("error"):
        return next(code for code in grpc.StatusCode if code.value[0] == result.error.code).name
    shapes, values, classes = _summarise_prediction(result.predictions[0])
    expected_shapes, expected_values, expected_classes = expected
    tolerance = _RELATIVE_TOLERANCE * np.linalg.norm(expected_values)
    is_correct = (
        shapes == expected_shapes
        and np.linalg.norm(values - expected_values) <= tolerance
        and all(contains_prediction(classes, best) for best in expected_classes[:1])
    )
    return "OK" if is_correct else "WRONG"


def measure_model(session, server, name, location):
    with Client(server.address) as client:
        (task,) = (model.task for model in client.models() if model.name == name)
    api = TaskApi(candidate_labels=_LABELS if task == "zero_shot" else ())
    traffic = rows.Traffic(request_size=8, api=api, model=name)
    (result,), profile_cells = rows.run_traffic(session, server, traffic)
    files = tuple(session.inputs["coco"])
    limits = {"engine": ceilings.measure_engine_rate(session, location, server.device, files)}
    notes = [task, *result.errors]
    return rows.format_cells(result.rate, limits, result.latency, profile_cells, notes)


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.tasks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("output_directory", type=Path, metavar="OUT")
    add("models", nargs="+", metavar="NAME=MODEL")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--photos", type=Path, default="../shared/data/coco", help="a directory of JPEG files")
    add("--seconds", type=float, default=2, help="duration of each row, after a warm-up")
    add("--processes", type=int, default=max(1, os.cpu_count() * 3 // 8), help="load generators")
    parser.set_defaults(rows=re.compile(""), row_limit=60, repeats=3)
    return parser.parse_args()


def main():
    options = parse_options()
    # Otherwise every process starts one thread per core when it imports NumPy.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    locations = dict(model.split("=", 1) for model in options.models)
    with BenchmarkSession(options) as session:
        session.inputs = {"coco": read_photos(options.photos, 64)}

        def preload_engines():
            for location in locations.values():
                ceilings.preload_engine(session, location)

        server = session.get_server(*options.models, during_startup=preload_engines)
        session.start_table("Tasks", *rows.COLUMNS)
        for name, location in locations.items():
            session.run_row(name, measure_model, server, name, location)
    return session.failed


if __name__ == "__main__":
    sys.exit(main())
