"""Compares a checkpoint's preprocessing with that of Transformers and timm."""

import json

import numpy as np
import pytest
from PIL import Image

from framelane_server.loaders.huggingface.checkpoint import read_checkpoint_config
from framelane_server.loaders.huggingface.processors import PROCESSORS, TORCHVISION_PROCESSORS
from framelane_server.loaders.huggingface.store import LocalCheckpointStore
from tests.support.model_directories import write_published_vit
from tests.support.reference import compute_network_input
from tests.support.reference_libraries import NEEDS_PYTORCH, create_transform

pytestmark = NEEDS_PYTORCH

# These sizes cover every rounding case of the crop and padding offsets.
IMAGE_SIZES = [(300, 200), (201, 333), (403, 300), (405, 300), (407, 300), (50, 50), (225, 224)]
KEEPS_ASPECT_RATIO = {"keep_aspect_ratio": True, "ensure_multiple_of": 14}
IMAGENET_STD = {"image_std": [0.229, 0.224, 0.225]}


def assert_same_inputs(directory, *, is_exact=True, is_padded=False):
    """Unless `is_padded`, the library pads only to the largest image of a batch."""
    preprocess = read_checkpoint_config(LocalCheckpointStore(directory)).preprocess
    transform = create_transform(directory)
    tolerance = 1e-4 if is_exact else 1.01 * preprocess.compute_gains().max()
    for width, height in IMAGE_SIZES:
        pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        actual, mask = compute_network_input(preprocess, pixels)
        if preprocess.fit == "pad" and not is_padded:
            actual = actual[: mask[:, 0].sum(), : mask[0].sum()]
        expected = transform(Image.fromarray(pixels))
        np.testing.assert_allclose(actual.transpose(2, 0, 1), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("processor_name", "settings"),
    [
        *((processor_name, {}) for processor_name in PROCESSORS),
        ("DeiT", {"size": 224}),
        ("DeiT", {"do_center_crop": False}),
        ("DeiT", {"size": [41, 57], "crop_size": [48, 30]}),
        ("ViT", {"size": {"height": 40, "width": 56}, "resample": 3, "do_normalize": False}),
        ("ViT", {"size": [40, 56], "resample": 0, "rescale_factor": 0.01}),
        ("ViT", {"size": [40, 356], "resample": 1}),
        ("ViT", {"size": 40, "do_pad": True, "use_square_size": True}),
        ("ConvNext", {"size": 100, "crop_pct": 0.9}),
        ("ConvNext", {"size": 100, "crop_pct": 1.15}),
        ("ConvNext", {"size": 100, "do_center_crop": True, "crop_size": [90, 64]}),
        ("ConvNext", {"do_center_crop": True, "crop_size": 99}),
        ("Beit", {"size": 256, "do_center_crop": True}),
        ("Bit", {"size": 70, "crop_size": 63}),
        ("Bit", {"size": 60, "crop_size": 71}),
        ("CLIP", {"size": {"shortest_edge": 64}, "crop_size": {"height": 48, "width": 61}}),
        ("CLIP", {"size": 64, "crop_size": 200, "use_square_size": True}),
        ("DINOv3ViT", {"size": 67, "do_center_crop": True, "crop_size": 56}),
        ("DPT", {"size": 64, "ensure_multiple_of": 32, "do_pad": True, "size_divisor": 16}),
        ("EfficientNet", {"size": 64, "resample": 0} | IMAGENET_STD),
        ("EfficientNet", {"do_center_crop": True, "include_top": False}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"rescale_offset": True, "do_normalize": False} | IMAGENET_STD),
        ("Levit", {"size": 100, "crop_size": 100}),
        ("Levit", {"size": [70, 90], "crop_size": 64}),
        ("MobileViT", {"size": 288, "resample": 2, "do_normalize": True}),
        ("MobileViT", {"do_flip_channel_order": False}),
        ("PoolFormer", {"size": [64, 64], "crop_size": 64, "crop_pct": 0.95}),
        ("PoolFormer", {"size": [48, 64], "crop_size": [48, 64]}),
        ("PoolFormer", {"size": [48, 64], "do_center_crop": False}),
        ("PPLCNet", {"resize_short": 70, "crop_size": 63}),
        ("Segformer", {"size": 64, "do_center_crop": True, "crop_size": 48}),
    ],
)
def test_preprocessing_matches_transformers(tmp_path, processor_name, settings):
    directory = write_published_vit(tmp_path / "net")
    settings = {"image_processor_type": f"{processor_name}ImageProcessor"} | settings
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    assert_same_inputs(directory, is_exact=processor_name not in TORCHVISION_PROCESSORS)


def test_rt_detr_is_padded_to_pad_size(tmp_path):
    directory = write_published_vit(tmp_path / "net", architectures=["DFineForObjectDetection"])
    settings = {
        "image_processor_type": "RTDetrImageProcessor",
        "size": {"max_height": 49, "max_width": 61},
        "do_pad": True,
        "pad_size": {"height": 64, "width": 96},
        "do_normalize": True,
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    assert_same_inputs(directory, is_padded=True)


def test_detr_fits_inside_max_height_and_max_width(tmp_path):
    directory = write_published_vit(tmp_path / "net", architectures=["DetrForObjectDetection"])
    size = {"max_height": 49, "max_width": 61}
    settings = {"image_processor_type": "DetrImageProcessor", "size": size}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    assert_same_inputs(directory)


@pytest.mark.parametrize(
    ("architecture", "processor_name", "settings"),
    [
        ("YolosForObjectDetection", "Yolos", {"size": {"shortest_edge": 70, "longest_edge": 100}}),
        ("YolosForObjectDetection", "Yolos", {"size": 224, "max_size": 300}),
        ("YolosForObjectDetection", "Yolos", {"size": {"max_height": 49, "max_width": 61}}),
        ("RTDetrForObjectDetection", "RTDetr", {}),
        ("DepthAnythingForDepthEstimation", "DPT", {"size": 60, "ensure_multiple_of": 14}),
        *(
            ("DepthAnythingForDepthEstimation", "DPT", {"size": size} | KEEPS_ASPECT_RATIO)
            for size in (70, 252, [230, 300], 518)
        ),
    ],
)
def test_variable_sizes_match_transformers(tmp_path, architecture, processor_name, settings):
    directory = write_published_vit(tmp_path / "net", architectures=[architecture])
    settings = {"image_processor_type": f"{processor_name}ImageProcessor"} | settings
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    assert_same_inputs(directory)


@pytest.mark.parametrize(
    "settings",
    [
        {"tag": "defaults"},
        {"crop_pct": 0.95, "test_input_size": [3, 288, 288], "test_crop_pct": 1.0},
        {"input_size": [3, 65, 65], "crop_pct": 1.0, "interpolation": "bilinear"},
        {"input_size": [3, 40, 56], "crop_pct": 1.0, "crop_mode": "squash"},
        {"interpolation": "nearest", "mean": [0, 0.1, 0.2], "std": [1, 0.5, 0.25]},
        *(
            {"input_size": [3, *size], "crop_pct": fraction, "crop_mode": mode}
            for mode in ("center", "squash", "border")
            for size in ((32, 32), (41, 56))
            for fraction in (0.9, 1.0, 1.15)
        ),
    ],
)
def test_preprocessing_matches_timm(tmp_path, settings):
    config = {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_inputs(tmp_path)
