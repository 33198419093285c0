"""Checkpoints that resize and then crop or pad, served and compared with Pillow."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
from PIL import Image

from framelane import Client
from framelane_server.loaders.model_directory import write_model_directory
from tests.support.harness import Server
from tests.support.model_directories import make_model, write_echo_model
from tests.support.model_loading import get_load_error, load_model_from_path, update_json_file
from tests.support.reference import assert_images_close

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8))
IMAGENET_MEAN, IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
BORDER = np.full((4, 32, 3), (124, 116, 104)) / 255  # timm pads with the rounded mean.


def resize_and_crop(size, box):
    """Returns values from 0 to 1. Pillow pads with black where `box` is outside the image."""
    return np.asarray(IMAGE.resize(size, Image.Resampling.BICUBIC).crop(box)) / 255


def normalise_imagenet(values):
    return (values - IMAGENET_MEAN) / IMAGENET_STD


# Each model's processor class or timm settings, and the input that its library computes for IMAGE.
CASES = {
    "deit": ("DeiT", 2 * resize_and_crop((256, 256), (16, 16, 240, 240)) - 1),
    "mobilevit": ("MobileViT", resize_and_crop((336, 224), (40, -16, 296, 240))[..., ::-1]),
    "efficientnet": ("EfficientNet", 4 * resize_and_crop((346, 346), (0, 0, 346, 346)) - 2),
    "squash": (
        {"input_size": [3, 32, 32], "crop_mode": "squash", "crop_pct": 0.9},
        normalise_imagenet(resize_and_crop((35, 35), (2, 2, 34, 34))),
    ),
    "center": (
        {"input_size": [3, 32, 64]},
        normalise_imagenet(resize_and_crop((73, 49), (4, 8, 68, 40))),
    ),
    "border": (
        {"input_size": [3, 32, 32], "crop_mode": "border"},
        normalise_imagenet(np.vstack([BORDER, resize_and_crop((36, 24), (2, 0, 34, 24)), BORDER])),
    ),
}


def write_checkpoint(directory, settings, value_count):
    """Writes an encoder whose embedding is its flattened input."""
    directory.mkdir()
    graph = make_model(
        [onnx.helper.make_node("Flatten", ["pixel_values"], ["pooler_output"])],
        {"pixel_values": ("float32", [1, 3, "height", "width"])},
        {"pooler_output": ("float32", [1, value_count])},
    )
    onnx.save(graph, directory / "model.onnx")
    if isinstance(settings, str):
        config = {"architectures": [f"{settings}Model"]}
        processor = {"image_processor_type": f"{settings}ImageProcessor"}
        (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    else:
        config = {"architecture": "resnet18", "num_classes": 0, "pretrained_cfg": settings}
    (directory / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    for name, (settings, expected) in CASES.items():
        write_checkpoint(directory / name, settings, expected.size)
    return directory


@pytest.fixture(scope="module")
def client(repository, device):
    directories = (repository / name for name in CASES)
    with (
        Server(*directories, "--frontends", 0, "--lanes", 1, device=device) as server,
        Client(server.address) as client,
    ):
        yield client


@pytest.mark.parametrize("name", CASES)
def test_a_served_checkpoint_s_input_matches_its_library(client, repository, name):
    expected = CASES[name][1]
    (result,) = client.infer([IMAGE], name)
    actual = result.embedding.reshape(3, *expected.shape[:2]).transpose(1, 2, 0)
    gains = load_model_from_path(repository / name).info.preprocess.compute_gains()
    assert_images_close(actual / gains, expected / gains, max_error=2.2)


@pytest.mark.parametrize("name", CASES)
def test_the_written_model_toml_has_the_same_preprocessing(repository, tmp_path, name):
    model = load_model_from_path(repository / name)
    write_model_directory(model, tmp_path)
    actual, expected = load_model_from_path(tmp_path).info.preprocess, model.info.preprocess
    assert dataclasses.asdict(actual) == dataclasses.asdict(expected)


def test_a_mean_above_255_survives_the_written_model_toml(tmp_path):
    write_checkpoint(tmp_path / "net", "EfficientNet", 3 * 346 * 346)
    update_json_file(tmp_path / "net" / "preprocessor_config.json", rescale_offset=True)
    model = load_model_from_path(tmp_path / "net")
    assert model.info.preprocess.mean == (382.5,)
    (directory := tmp_path / "written").mkdir()
    write_model_directory(model, directory)
    actual = load_model_from_path(directory).info.preprocess
    assert dataclasses.asdict(actual) == dataclasses.asdict(model.info.preprocess)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resize_width": 9}, "resize_height is missing"),
        ({"crop_rounding": "down"}, "crop_rounding needs resize_width and resize_height"),
        ({"resize_width": 9, "resize_height": 7}, "resize_height must be at least 8"),
        (
            {"resize_width": 9, "resize_height": 10**6},
            "resize_height must be an integer from 1 to 16384",
        ),
        ({"fit": "pad", "resize_width": 9, "resize_height": 8}, "must be at most 8 and 8"),
        (
            {"fit": "crop", "shortest_side": 9, "resize_width": 9, "resize_height": 9},
            "shortest_side cannot be combined with resize_width",
        ),
    ],
)
def test_an_invalid_resize_size_is_rejected(tmp_path, settings, message):
    assert message in get_load_error(
        write_echo_model(tmp_path / "net", width=8, height=8, **settings)
    )
