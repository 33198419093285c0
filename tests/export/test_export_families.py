"""Compares each family, served from a small seeded checkpoint, with Transformers."""

import functools
import warnings

import numpy as np
import pytest
from PIL import Image

from framelane import Client
from framelane_server.loaders.huggingface import export, exporter
from tests.support import reference_libraries, seeded_checkpoints
from tests.support.harness import Server
from tests.support.model_loading import build_plan, load_model_from_path
from tests.support.reference import create_test_image

pytestmark = reference_libraries.NEEDS_PYTORCH

SAVE_FUNCTIONS = {
    "yolos": seeded_checkpoints.save_yolos,
    "rt_detr": seeded_checkpoints.save_rt_detr,
    "rt_detr_v2": functools.partial(seeded_checkpoints.save_rt_detr, prefix="RTDetrV2"),
    "d_fine": functools.partial(seeded_checkpoints.save_rt_detr, prefix="DFine"),
    "segformer": seeded_checkpoints.save_segformer,
    "depth_anything": seeded_checkpoints.save_depth_anything,
    "clip": functools.partial(seeded_checkpoints.save_zero_shot, prefix="CLIP"),
    "siglip": functools.partial(seeded_checkpoints.save_zero_shot, prefix="Siglip"),
}
# Between them, they use every bucket, and each branch of the resize rules.
IMAGE_SIZES = [(320, 240), (300, 200), (201, 301), (64, 64), (480, 200), (96, 230), (90, 41)]
LABELS = ["a cat", "Two Dogs", "bus"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Has every checkpoint and its export. Exporting in this process imports PyTorch only once."""
    root = tmp_path_factory.mktemp("families")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(
            export, "run_exporter", lambda _, library, rest: exporter.export_graph(library, *rest)
        )
        for name, save in SAVE_FUNCTIONS.items():
            load_model_from_path(save(root / name))
    return root


@pytest.fixture(scope="module")
def client(root, device):
    arguments = *(root / name for name in SAVE_FUNCTIONS), "--cache-dir", root / "cache"
    with Server(*arguments, device=device) as server, Client(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def images():
    pixels = (create_test_image(*size, seed) for seed, size in enumerate(IMAGE_SIZES))
    return [*map(Image.fromarray, pixels)]


@pytest.mark.parametrize("name", ["yolos", "rt_detr", "rt_detr_v2", "d_fine"])
def test_detections_match_the_library(root, client, images, name):
    expected = reference_libraries.compute_detections(root / name, images)
    assert expected[..., 1].std() > 0.02  # Or the tolerances below would accept anything.
    assert expected[..., 2:].std(axis=1).mean() > 5
    results = client.infer(images, name, min_score=0)
    for image, result, rows in zip(images, results, expected, strict=True):
        rows[:, 2:] = rows[:, 2:].clip(0, image.size * 2)
        actual = np.array([(item.index, item.score, *item.box) for item in result.detections])
        distances = np.abs((actual[:, None] - rows) * [2, 100, 1, 1, 1, 1]).max(axis=2)
        assert actual.shape == rows.shape
        assert distances.min(axis=0).max() < 1


def test_class_maps_match_the_library(root, client, images):
    expected = reference_libraries.compute_class_maps(root / "segformer", images)
    for result, classes in zip(client.infer(images, "segformer"), expected, strict=True):
        assert np.bincount(classes.ravel()).max() < 0.9 * classes.size
        assert np.mean(result.segmentation == classes) > 0.99


def test_depth_maps_match_the_library(root, client, images):
    expected = reference_libraries.compute_depth_maps(root / "depth_anything", images)
    for result, depth in zip(client.infer(images, "depth_anything"), expected, strict=True):
        assert depth.std() > 0.1 * depth.mean()
        np.testing.assert_allclose(result.depth, depth, rtol=0.01, atol=0.002 * depth.max())


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_label_scores_match_the_library(root, client, images, name):
    expected = reference_libraries.compute_label_scores(root / name, images, LABELS)
    assert expected.std(axis=0).max() > 0.02
    results = client.infer(images, name, candidate_labels=LABELS, top_k=len(LABELS))
    scores = [{item.label: item.score for item in result.classes} for result in results]
    actual = [[row[label] for label in LABELS] for row in scores]
    np.testing.assert_allclose(actual, expected, atol=0.005)


@pytest.mark.parametrize("name", ["yolos", "depth_anything"])
def test_tensorrt_builds_the_graph(root, name, tmp_path):
    assert len(build_plan(load_model_from_path(root / name), "fp16", tmp_path)) > 1000
