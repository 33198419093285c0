"""Checks an ensemble against separate calls, and tiled DETR against SAHI, on the COCO photos.

    python -m benchmarks.ensemble_accuracy COCO DETR CLASSIFIER EMBEDDER [--sahi CHECKPOINT]

COCO is a directory of photos with annotations.json. SAHI needs DETR's Transformers checkpoint.
The exit status is 1 if a step's result differs, or if the two mAPs are more than a point apart.
"""

import contextlib
import io
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.load import create_parser, parse_arguments
from benchmarks.tiling import create_mosaic, load_sahi_model, run_sahi
from framelane import Client
from tests.export.test_export_accuracy import compute_mean_average_precision
from tests.support.ensembles import infer_regions, write_ensemble
from tests.support.harness import Server

MOSAIC_SIZE, MOSAIC_SIDE, TILE_SIZE, MIN_SCORE = (1920, 1440), 3, 800, 0.3
STEPS = (
    {"name": "objects", "model": "detr"},
    {"name": "kind", "model": "classifier", "parent": "objects"},
    {"name": "features", "model": "embedder", "parent": "objects"},
)


def compare_steps(client, files):
    """Print the largest differences from separate calls, and return whether they are rounding."""
    box_errors, score_errors, similarities, unmatched_count = [], [], [], 0
    for file in files:  # One at a time, so that the detector runs the same engine in both.
        (result,), (direct,) = (client.infer([file], model) for model in ("ensemble", "detr"))
        detections = result.detections
        if [d.index for d in detections] != [d.index for d in direct.detections]:
            unmatched_count += 1
            continue
        classes, embeddings = (
            infer_regions(client, file, direct.detections, model)
            for model in ("classifier", "embedder")
        )
        for actual, *expected in zip(
            detections, direct.detections, classes, embeddings, strict=True
        ):
            box_errors.append(abs(np.subtract(actual.box, expected[0].box)).max())
            best, scores = (
                actual.steps["kind"].classes[0],
                {c.index: c.score for c in expected[1].classes},
            )
            score_errors.append(abs(best.score - scores.get(best.index, 0)))
            vectors = actual.steps["features"].embedding, expected[2].embedding
            similarities.append(np.dot(*vectors) / np.linalg.norm(vectors, axis=1).prod())
    print(
        f"{len(files)} photos, {len(box_errors)} crops; {unmatched_count} photos differ. "
        f"Largest differences: box {max(box_errors):.4f} px, class score {max(score_errors):.5f}, "
        f"embedding cosine {min(similarities):.6f}"
    )
    is_close = max(box_errors) < 0.5 and max(score_errors) < 0.03 and min(similarities) > 0.999
    return is_close and not unmatched_count


def create_mosaics(annotations, files):
    """Return mosaics of the photos, and their boxes as a COCO data set."""
    from pycocotools.coco import COCO

    mosaics, coco = [], COCO()
    coco.dataset = annotations | {"images": [], "annotations": []}
    photos = list(zip(annotations["images"], files, strict=False))
    for mosaic_id, group in enumerate(itertools.batched(photos, MOSAIC_SIDE**2)):
        cells = list(itertools.islice(itertools.cycle(group), MOSAIC_SIDE**2))
        file, cell_size = create_mosaic(
            [file for _, file in cells], MOSAIC_SIDE, MOSAIC_SIDE, MOSAIC_SIZE
        )
        mosaics.append(file)
        coco.dataset["images"].append({"id": mosaic_id})
        for index, (image, _) in enumerate(cells):
            scale = np.tile(np.divide(cell_size, (image["width"], image["height"])), 2)
            offset = *np.multiply(divmod(index, MOSAIC_SIDE)[::-1], cell_size), 0, 0
            for each in annotations["annotations"]:
                if each["image_id"] == image["id"]:
                    box = (each["bbox"] * scale + offset).tolist()
                    fields = {"id": len(coco.dataset["annotations"]) + 1, "image_id": mosaic_id}
                    coco.dataset["annotations"].append(
                        each | fields | {"bbox": box, "area": box[2] * box[3]}
                    )
    coco.createIndex()
    return mosaics, coco


def compare_tiling(client, annotations, files, sahi_model):
    """Print each method's mAP, and return whether tiles are within a point of SAHI."""
    with contextlib.redirect_stdout(io.StringIO()):
        mosaics, coco = create_mosaics(annotations, files)
        rows = {"SAHI": [run_sahi(sahi_model, file, TILE_SIZE) for file in mosaics]}
        for name, tile_size in ("tiles", TILE_SIZE), ("no tiles", 0):
            results = client.infer(mosaics, "detr", tile_size=tile_size, min_score=MIN_SCORE)
            rows[name] = [[(d.index, d.score, *d.box) for d in r.detections] for r in results]
        scores = {name: compute_mean_average_precision(coco, each) for name, each in rows.items()}
    for name, score in scores.items():
        print(
            f"{name}: mAP {score:.2f}, {sum(map(len, rows[name]))} boxes in {len(mosaics)} mosaics"
        )
    return abs(scores["tiles"] - scores["SAHI"]) <= 1


def main():
    parser = create_parser(__doc__)
    for name in ("detr", "classifier", "embedder"):
        parser.add_argument(name)
    parser.add_argument("--sahi", metavar="CHECKPOINT")
    parser.add_argument("--max-photos", type=int)
    options, serve_arguments = parse_arguments(parser)
    annotations = json.loads(Path(options.photos, "annotations.json").read_text())
    images = annotations["images"][: options.max_photos]
    files = [Path(options.photos, image["file_name"]).read_bytes() for image in images]
    models = [f"{step['model']}={getattr(options, step['model'])}" for step in STEPS]
    with tempfile.TemporaryDirectory() as directory:
        models.append(write_ensemble(Path(directory, "ensemble"), *STEPS))
        server = Server(*models, *serve_arguments, device=options.device)
        with server, Client(server.address) as client:
            if options.device != "cpu":
                server.wait_for_warmup()
            is_correct = compare_steps(client, files)
            if options.sahi:
                model = load_sahi_model("huggingface", options.sahi, options.device, MIN_SCORE)
                is_correct &= compare_tiling(client, annotations, files, model)
    return not is_correct


if __name__ == "__main__":
    sys.exit(int(main()))
