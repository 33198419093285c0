"""Times Ultralytics' batched `predict` on JPEG files, for `benchmarks.yolo`.

Usage: yolo_predict.py PHOTO_DIRECTORY DEVICE SECONDS CHECKPOINT...

It warms up each checkpoint and prints an empty line. Then, for each checkpoint path on standard
input, it prints the images per second and the detections per image.
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
report = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # The library prints to standard output.

from ultralytics import YOLO  # noqa: E402

BATCH_SIZE = 32
IMAGES_PER_CALL = 3 * BATCH_SIZE


def count_detections(model, list_path, device):
    """A file of paths is read in batches, where a list would be decoded all at once."""
    options = {"batch": BATCH_SIZE, "device": device, "quantize": 16 if device == "cuda" else None}
    return list(map(len, model.predict(list_path, stream=True, verbose=False, **options)))


def main(list_path, photo_directory, device, seconds, *checkpoints):
    paths = itertools.cycle(sorted(Path(photo_directory).resolve().glob("*.jpg")))
    list_path.write_text("\n".join(map(str, itertools.islice(paths, IMAGES_PER_CALL))))
    models = {checkpoint: YOLO(checkpoint) for checkpoint in checkpoints}
    for model in models.values():
        count_detections(model, list_path, device)
    print(file=report, flush=True)
    for line in sys.stdin:
        counts, start_time = [], time.monotonic()
        while time.monotonic() < start_time + float(seconds):
            counts += count_detections(models[line.strip()], list_path, device)
        rate = len(counts) / (time.monotonic() - start_time)
        print(rate, sum(counts) / len(counts), file=report, flush=True)


with tempfile.TemporaryDirectory() as directory:
    main(Path(directory, "photos.txt"), *sys.argv[1:])
