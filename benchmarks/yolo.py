"""Times Ultralytics exports through gRPC, beside their engines and the library's own `predict`.

    python -m benchmarks.yolo OUT yolo11n.onnx yolo11n-seg.onnx --python ULTRALYTICS_PYTHON

Each export, or its model directory, needs its checkpoint beside it, as in yolo11n.pt. Both sides
start from the same JPEG files. Every result is compared with the idle server's. Writes
results.md to the directory OUT.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.compare import ceilings, rows
from benchmarks.compare.bench import BenchmarkSession
from benchmarks.load import read_photos
from framelane import Client

_PREDICT_PROGRAM = Path(__file__).with_name("yolo_predict.py")


def measure_export(session, server, predictor, path):
    with Client(server.address) as client:
        results = client.infer(session.inputs["coco"], path.stem)
    detection_count = sum(len(result.detections) for result in results) / len(results)
    traffic = rows.Traffic(model=path.stem)
    (result,), profile_cells = rows.run_traffic(session, server, traffic)
    limits = {"engine": ceilings.measure_engine_rate(session, str(path), server.device)}
    print(path.with_suffix(".pt"), file=predictor.stdin, flush=True)
    library_rate, library_count = map(float, predictor.stdout.readline().split())
    notes = [
        f"{result.rate / library_rate:.1f}x `predict`'s {library_rate:,.0f}",
        f"{detection_count:.1f} detections per image, and {library_count:.1f} with `predict`",
        *result.errors,
    ]
    return rows.format_cells(result.rate, limits, result.latency, profile_cells, notes)


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.yolo",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("output_directory", type=Path, metavar="OUT")
    add("exports", nargs="+", type=Path, metavar="MODEL")
    add("--python", default=sys.executable, help="an interpreter that has Ultralytics")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--photos", type=Path, default="../shared/data/coco", help="a directory of JPEG files")
    add("--seconds", type=float, default=2, help="duration of each row, after a warm-up")
    add("--processes", type=int, default=max(1, os.cpu_count() * 3 // 8), help="load generators")
    parser.set_defaults(rows=re.compile(""), row_limit=90, repeats=3)
    return parser.parse_args()


def main():
    options = parse_options()
    command = [
        options.python,
        _PREDICT_PROGRAM,
        options.photos,
        options.device,
        str(options.seconds),
        *(path.with_suffix(".pt") for path in options.exports),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as predictor, BenchmarkSession(options) as session:
        # Otherwise every process starts one thread per core when it imports NumPy.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        session.inputs = {"coco": read_photos(options.photos, 64)}

        def preload_engines():
            for path in options.exports:
                ceilings.preload_engine(session, str(path))

        server = session.get_server(*options.exports, during_startup=preload_engines)
        predictor.stdout.readline()  # It has warmed up.
        session.start_table("Ultralytics exports", *rows.COLUMNS)
        for path in options.exports:
            session.run_row(path.stem, measure_export, server, predictor, path)
    return session.failed


if __name__ == "__main__":
    sys.exit(main())
