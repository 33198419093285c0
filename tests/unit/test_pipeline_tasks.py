"""Maps, tensors and zero-shot classes, from the in-process API and `framelane profile`."""

import subprocess
import sys

import cv2
import numpy as np
import pytest

from framelane import Pixels, Region
from tests.support.maps import resize_channels, write_map_model
from tests.support.model_directories import create_reshape_graph, write_image_model
from tests.support.reference import create_test_image
from tests.support.zero_shot import compute_scores, compute_text_embedding, write_zero_shot_model

RGB = create_test_image(203, 131)
SMALL_RGB = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pipeline")
    write_map_model(directory / "segmentation", "segmentation", 5)
    write_map_model(directory / "depth", "depth", 1)
    graph = create_reshape_graph(4, 4, {"heatmap": (2, 3, 5), "vector": (7,)})
    write_image_model(directory / "tensors", graph, task="tensors", extra_toml="batch_sizes = [4]")
    write_zero_shot_model(directory / "zero_shot", "softmax", ["w1", "w2"], "batch_sizes = [4]")
    return directory


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


@pytest.fixture
def open_pipeline(models, cp):
    from framelane_server.pipeline import Pipeline

    return lambda name: Pipeline(models / name, lanes=1)


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["segmentation", "depth"])
def test_each_row_has_a_map_of_its_own_size(open_pipeline, cp, task):
    sizes = [(203, 131), *((30 + 9 * index, 100 - index) for index in range(6))]
    frames = [
        cp.asarray(RGB),
        Pixels(cp.asarray(RGB), regions=[Region(1, 2, *s) for s in sizes[1:]]),
    ]
    with open_pipeline(task) as pipeline:
        maps, actual_sizes, logits = pipeline.submit(frames, logits=True).on_host()
    assert actual_sizes.tolist() == [[height, width] for width, height in sizes]
    for actual, size, channels in zip(maps, sizes, logits.reshape(7, -1, 32, 48), strict=True):
        if task == "depth":
            expected = resize_channels(channels, *size, cv2.INTER_CUBIC)[0]
            np.testing.assert_allclose(actual, expected, atol=0.01)
        else:
            assert np.mean(actual == resize_channels(channels, *size).argmax(axis=0)) > 0.999


@pytest.mark.gpu
def test_tensors_are_a_dictionary_of_shaped_arrays(open_pipeline, cp):
    with open_pipeline("tensors") as pipeline:
        outputs = pipeline.submit([cp.asarray(SMALL_RGB), cp.asarray(SMALL_RGB // 2)]).on_host()
    values = np.reshape([SMALL_RGB, SMALL_RGB // 2], (2, -1))
    np.testing.assert_array_equal(outputs["heatmap"], values[:, :30].reshape(2, 2, 3, 5))
    np.testing.assert_array_equal(outputs["vector"], values[:, 30:37])


@pytest.mark.gpu
def test_labels_are_scored_and_texts_embedded(open_pipeline, cp):
    with open_pipeline("zero_shot") as pipeline:
        assert pipeline.labels == ("w1", "w2")
        for labels in ([], ["w5", "w6", "w7"]):
            outputs = pipeline.submit([cp.asarray(SMALL_RGB)], candidate_labels=labels).on_host()
            scores = compute_scores(SMALL_RGB.ravel() - 128.0, labels or pipeline.labels)
            assert outputs.classes[0].tolist() == np.argsort(-scores).tolist()
            np.testing.assert_allclose(outputs.scores[0], np.sort(scores)[::-1], atol=1e-5)
        embeddings = pipeline.embed_texts(["a w3"], normalise=False)
    np.testing.assert_allclose(embeddings, [compute_text_embedding("a w3")], atol=1e-5)


@pytest.mark.parametrize("task", ["depth", "zero_shot"])
def test_profile_times_the_task(models, device, task):
    command = [sys.executable, "-m", "framelane", "profile", models / task, "--device", device]
    command += ["--batch-size", "2", "--runs", "1"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Network and post-processing" in output
