"""Measures framelane, with its default settings, against the hardware's ceilings and a peer.

    python -m benchmarks.compare OUT --peer 127.0.0.1:8001 --peer-pid PID --no-server RATE

Writes results.md, row by row, and latency.png to the directory OUT. The peer is any Open Inference
Protocol server that serves the same classifier as `resnet50`, with the input IMAGE and the outputs
CLASSES and SCORES. Run it from the repository root, on an otherwise idle machine.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from benchmarks.compare import headline, traffic, wide
from benchmarks.compare.bench import BenchmarkSession
from benchmarks.load import PROCESS_CONTEXT

SECTIONS = {
    "headline": headline.run_headline,
    "plot": headline.plot_latency,
    **wide.SECTIONS,
    "traffic": traffic.run_traffic_section,
}
MODELS = {
    "resnet50": "microsoft/resnet-50",
    "resnet18": "timm/resnet18.a1_in1k",
    "vit": "google/vit-base-patch16-224",
    "dinov2": "facebook/dinov2-small",
    "detr": "facebook/detr-resnet-50",
}


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compare",
        description=__doc__,
        epilog="MODEL_COPIES may name a directory that contains a copy of each model's repository.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("output_directory", type=Path, metavar="OUT")
    add("--sections", nargs="+", choices=[*SECTIONS, "wide"], default=list(SECTIONS))
    add("--rows", type=re.compile, default="", metavar="REGEX", help="run only the matching rows")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--data", type=Path, default="../shared/data", help="contains photos, coco and formats")
    add("--seconds", type=float, default=1.5, help="duration of each row, after a warm-up")
    add("--row-limit", type=float, default=25, metavar="SECONDS", help="timeout of each row")
    add("--processes", type=int, default=max(1, os.cpu_count() * 3 // 8), help="load generators")
    add("--repeats", type=int, default=3, help="runs or intervals of a row, for the median")
    add("--perf-analyzer", default=os.environ.get("PERF_ANALYZER"), metavar="COMMAND")
    add("--peer", metavar="HOST:PORT")
    add("--peer-pid", type=int, metavar="PID", help="the peer's root process, for its CPU time")
    add("--no-server", type=float, metavar="RATE", help="images/s of the peer's libraries alone")
    add("--image-sets", type=Path, metavar="DIR", help="has a directory of files for each set")
    add("--no-server-rates", type=Path, metavar="FILE", help='JSON, as {"resnet50/SET": RATE}')
    copies = os.environ.get("MODEL_COPIES")
    for name, hub_name in MODELS.items():
        default = f"{copies}/{hub_name.partition('/')[2]}" if copies else f"hf://{hub_name}"
        add(f"--{name}", default=default, metavar="MODEL", help="default: %(default)s")
    return parser.parse_args()


def main():
    options = parse_options()
    # Otherwise every process starts one thread per core when it imports NumPy.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    PROCESS_CONTEXT.set_forkserver_preload([wide.__name__])
    selected = {*options.sections, *(wide.SECTIONS if "wide" in options.sections else ())}
    with BenchmarkSession(options) as session:
        for name, run_section in SECTIONS.items():
            if name in selected:
                with session.isolate_failures(name):
                    run_section(session)
    return session.failed


if __name__ == "__main__":
    sys.exit(main())
