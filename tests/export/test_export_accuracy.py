"""Compares published models, served on real photos, with their own library.

MODEL_COPIES may name a directory with a copy of each repository, under the name after its slash.
REFERENCE_CACHE may name a directory that caches the libraries' outputs and the exports between
runs. Once it is populated, these tests need no PyTorch.
"""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from framelane import Client
from tests.support.harness import Server
from tests.support.reference import decode_image
from tests.support.reference_libraries import (
    HAS_PYTORCH,
    IGNORE_LIBRARY_WARNINGS,
    NO_PYTORCH_REASON,
    compute_detections,
    compute_embeddings,
    compute_label_scores,
    compute_logits,
)

COPIES_DIRECTORY, CACHE_DIRECTORY = (
    os.environ.get("MODEL_COPIES"),
    os.environ.get("REFERENCE_CACHE"),
)

pytestmark = [
    pytest.mark.skipif(not (HAS_PYTORCH or CACHE_DIRECTORY), reason=NO_PYTORCH_REASON),
    IGNORE_LIBRARY_WARNINGS,
    pytest.mark.timeout(1800),
]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """The server's cache, with the libraries' outputs in `answers`."""
    directory = tmp_path_factory.mktemp("cache")
    for name in ("answers", "exports"):
        Path(CACHE_DIRECTORY or directory, name).mkdir(parents=True, exist_ok=True)
        if CACHE_DIRECTORY:
            (directory / name).symlink_to(Path(CACHE_DIRECTORY, name).absolute())
    return directory


@pytest.fixture
def compute_both_results(device, cache):
    """Returns the server's results for `paths`, and those of `compute_reference`."""

    def compute_both_results(repository, paths, compute_reference, **options):
        model = (
            Path(COPIES_DIRECTORY, repository.partition("/")[2])
            if COPIES_DIRECTORY
            else f"hf://{repository}"
        )
        with (
            Server(model, "--cache-dir", cache, device=device) as server,
            Client(server.address) as client,
        ):
            results = client.infer(paths, **options)
            print(server.log)
        assert [result.error for result in results] == [None] * len(paths)

        directory = (
            model if COPIES_DIRECTORY else Path(hf_hub_download(repository, "config.json")).parent
        )
        digest = hashlib.sha256()
        for path in (
            *sorted(directory.glob("*config.json")),
            directory / "model.safetensors",
            *paths,
        ):
            digest.update(path.read_bytes())
        cache_path = (
            cache / "answers" / f"{compute_reference.__name__}-{digest.hexdigest()[:16]}.npy"
        )
        if not cache_path.exists():
            np.save(
                cache_path,
                compute_reference(
                    directory, [Image.fromarray(decode_image(p.read_bytes())) for p in paths]
                ),
            )
        return results, np.load(cache_path)

    return compute_both_results


@pytest.fixture
def photos(data):
    paths = sorted((data / "photos").iterdir())
    return [path for path in paths if path.suffix not in (".md", ".tsv")]


def compute_min_cosine(actual, expected):
    norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    cosines = (actual * expected).sum(axis=1) / norms
    print(f"cosine {cosines.mean():.6f} on average and {cosines.min():.6f} at minimum")
    return cosines.min()


@pytest.mark.parametrize("repository", ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224"])
def test_classes_agree_with_the_model_s_library(repository, compute_both_results, photos):
    results, expected = compute_both_results(repository, photos, compute_logits, logits=True)
    agreement = np.mean([result.classes[0].index for result in results] == expected.argmax(axis=1))
    print(f"{repository}: top-1 agrees on {agreement:.1%} of {len(photos)} photos")
    assert compute_min_cosine(np.array([result.logits for result in results]), expected) >= 0.999
    assert agreement >= 0.98


def test_embeddings_agree_with_the_model_s_library(compute_both_results, photos):
    results, expected = compute_both_results("facebook/dinov2-small", photos, compute_embeddings)
    assert compute_min_cosine(np.array([result.embedding for result in results]), expected) >= 0.999


def test_label_scores_agree_with_the_model_s_library(compute_both_results, data):
    labels = ["a Living-Room", "a kitchen w/ a <stove>", "teddy bears", "people skiing", "a zèbre"]
    repository = "google/siglip-base-patch16-224"

    def compute_siglip_scores(directory, images):
        pytest.importorskip("sentencepiece")  # Transformers does not read its tokenizer.json.
        if not COPIES_DIRECTORY:
            hf_hub_download(repository, "spiece.model")
        return compute_label_scores(directory, images, labels)

    paths = sorted((data / "coco").glob("*.jpg"))[:20]
    results, expected = compute_both_results(
        repository, paths, compute_siglip_scores, candidate_labels=labels, top_k=len(labels)
    )
    actual = np.array(
        [[c.score for c in sorted(r.classes, key=lambda c: c.index)] for r in results]
    )
    # Most scores are close to 0, so their logarithms are compared too.
    error, log_error = abs(actual - expected).max(), abs(np.log(actual / expected)).max()
    print(f"the scores, up to {expected.max():.3f}, differ by {error:.5f}, or {log_error:.1%}")
    assert expected.max() > 0.01
    assert error < 0.01
    assert log_error < 0.2


def test_detections_agree_with_the_model_s_library(compute_both_results, data):
    coco = pytest.importorskip("pycocotools.coco").COCO(data / "coco" / "annotations.json")
    paths = [data / "coco" / image["file_name"] for image in coco.imgs.values()]
    results, expected = compute_both_results(
        "facebook/detr-resnet-50", paths, compute_detections, min_score=0
    )
    actual = [[(d.index, d.score, *d.box) for d in result.detections] for result in results]
    actual_map, expected_map = (
        compute_mean_average_precision(coco, rows) for rows in (actual, expected)
    )
    print(f"mAP {actual_map:.2f}, and {expected_map:.2f} in the library, on {len(paths)} photos")
    assert expected_map > 30
    assert abs(actual_map - expected_map) <= 1


def compute_mean_average_precision(coco, rows_by_image):
    """Returns percentage points. This model's class indices are COCO's category ids."""
    from pycocotools.cocoeval import COCOeval

    detections = [
        (image, left, top, right - left, bottom - top, score, index)
        for image, rows in zip(coco.imgs, rows_by_image, strict=True)
        for index, score, left, top, right, bottom in rows
    ]
    evaluation = COCOeval(coco, coco.loadRes(np.array(detections)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]
