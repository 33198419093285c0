"""Saves Ultralytics' predictions from ONNX files. Runs in Ultralytics' environment.

Usage: ultralytics_predictions.py EXPORT_DIRECTORY PHOTO...

Each export gets an .npz file beside it, whose keys are a photo's index and an array's name.
"""

import sys
from pathlib import Path

import numpy as np
from ultralytics import RTDETR, YOLO


def convert_result(result):
    arrays = {
        name: getattr(result, name).data.numpy()
        for name in ("boxes", "obb", "masks", "keypoints", "probs", "semantic_mask", "depth")
        if getattr(result, name) is not None
    }
    return arrays | {"labels": np.array(list(result.names.values()))}


def save_predictions(export_path, photo_paths):
    model, arrays = (RTDETR if "rtdetr" in export_path.name else YOLO)(export_path), {}
    for index, photo_path in enumerate(photo_paths):
        # With a dynamic export, `rect` would pad each photo less than a fixed one does.
        (result,) = model.predict(photo_path, device="cpu", rect=False, verbose=False)
        arrays |= {f"{index}/{name}": array for name, array in convert_result(result).items()}
    np.savez_compressed(export_path.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob("*.onnx")):
        save_predictions(path, sys.argv[2:])
