"""Builds ResNet graphs from Transformers checkpoints."""

import csv
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import try_to_load_from_cache
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps

from framelane_server.common.errors import ModelError
from tests.support.model_directories import write_tiny_resnet
from tests.support.model_loading import load_model_from_path, update_json_file

PHOTO_DIRECTORY = Path(__file__).parents[5] / "shared" / "data" / "photos"


def load_preprocess(directory, **settings):
    (write_tiny_resnet(directory) / "preprocessor_config.json").write_text(json.dumps(settings))
    return load_model_from_path(directory).info.preprocess


def compile_graph(graph):
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(graph.SerializeToString())
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def run_numpy_resnet(weights, x, strides):
    """Runs the network with batch norm unfolded. `strides` has a tuple for each block."""

    def extract_windows(x, size, stride):
        padded = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2])
        return sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]

    def run_layer(path, x, stride):
        kernel = weights[f"{path}.convolution.weight"]
        x = np.einsum("nchwyx,fcyx->nfhw", extract_windows(x, kernel.shape[-1], stride), kernel)
        gamma, beta, mean, variance = (
            weights[f"{path}.normalization.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    x = extract_windows(run_layer("resnet.embedder.embedder", x, 2).clip(0), 3, 2).max(axis=(4, 5))
    for block, block_strides in zip(
        ["0.layers.0", "1.layers.0", "1.layers.1"], strides, strict=True
    ):
        path, branch = f"resnet.encoder.stages.{block}", x
        for index, stride in enumerate(block_strides):
            branch = run_layer(f"{path}.layer.{index}", branch.clip(0), stride)
        if branch.shape != x.shape:
            x = run_layer(f"{path}.shortcut", x, max(block_strides))
        x = (x + branch).clip(0)
    return x.mean(axis=(2, 3)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


@pytest.mark.parametrize(
    ("config", "strides"),
    [
        ({}, [(1, 1, 1), (1, 2, 1), (1, 1, 1)]),
        ({"downsample_in_first_stage": True}, [(1, 2, 1), (1, 2, 1), (1, 1, 1)]),
        ({"downsample_in_bottleneck": True}, [(1, 1, 1), (2, 1, 1), (1, 1, 1)]),
        ({"layer_type": "basic", "embedding_size": 32}, [(1, 1), (2, 1), (1, 1)]),
        (
            {"layer_type": "basic", "embedding_size": 32, "downsample_in_first_stage": True},
            [(2, 1), (2, 1), (1, 1)],
        ),
    ],
)
def test_the_graph_matches_an_unfolded_network(tmp_path, config, strides):
    model = load_model_from_path(write_tiny_resnet(tmp_path, **config))
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    images = np.random.default_rng(0).normal(size=(2, 3, 64, 64)).astype(np.float32)
    np.testing.assert_allclose(
        compile_graph(model.network)(images)[0],
        run_numpy_resnet(weights, images, strides),
        atol=1e-4,
    )


def test_resnet_50_matches_transformers():
    cached = try_to_load_from_cache("microsoft/resnet-50", "model.safetensors")
    if not (PHOTO_DIRECTORY.exists() and isinstance(cached, str)):
        pytest.skip("needs the sample photos, and microsoft/resnet-50 in the hub's cache")
    model = load_model_from_path(Path(cached).parent)
    network, preprocess = compile_graph(model.network), model.info.preprocess
    rows = csv.DictReader(
        (PHOTO_DIRECTORY / "expected.tsv").read_text().splitlines(), delimiter="\t"
    )
    for row in list(rows)[::10]:
        with Image.open(PHOTO_DIRECTORY / row["file"]) as photo:
            image = ImageOps.exif_transpose(photo).convert("RGB")
        width, height, left, top = preprocess.compute_placement(*image.size)
        resized = image.resize((width, height), Image.Resampling[preprocess.interpolation.upper()])
        pixels = np.asarray(resized)[-top:, -left:][: preprocess.height, : preprocess.width]
        tensor = (pixels - preprocess.get_means()) * preprocess.compute_gains()
        exponentials = np.exp(network(tensor.transpose(2, 0, 1)[None])[0][0])
        classes = json.loads(f"[{row['top5_classes']}]")
        assert exponentials.argmax() == classes[0]
        expected = json.loads(f"[{row['top5_scores']}]")
        assert exponentials[classes] / exponentials.sum() == pytest.approx(expected, abs=2e-4)


def test_labels_follow_their_indices(tmp_path):
    labels = {str(index): f"label {index}" for index in reversed(range(10))}
    model = load_model_from_path(write_tiny_resnet(tmp_path, id2label=labels))
    assert model.info.labels == tuple(f"label {index}" for index in range(10))
    assert model.precision == "auto"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_are_converted_to_float32(tmp_path, dtype):
    path = write_tiny_resnet(tmp_path) / "model.safetensors"
    weights_16_bit = {
        name: w.astype(dtype) for name, w in safetensors.numpy.load_file(path).items()
    }
    safetensors.numpy.save_file(weights_16_bit, path)
    graph = load_model_from_path(tmp_path).network
    safetensors.numpy.save_file(
        {name: w.astype(np.float32) for name, w in weights_16_bit.items()}, path
    )
    assert graph == load_model_from_path(tmp_path).network


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"size": 224}, (224, "crop", 256, "bicubic")),
        ({"size": {"shortest_edge": 224}, "resample": 2}, (224, "crop", 256, "bilinear")),
        ({"size": 224, "crop_pct": 0.95, "resample": 0}, (224, "crop", 235, "nearest")),
        ({"size": 383, "crop_pct": None}, (383, "crop", 437, "bicubic")),
        ({"size": 384, "crop_pct": 0.5}, (384, "stretch", 0, "bicubic")),
        ({}, (384, "stretch", 0, "bicubic")),
    ],
)
def test_processor_geometry(tmp_path, settings, expected):
    actual = load_preprocess(tmp_path, **settings)
    assert (actual.width, actual.fit, actual.shortest_side, actual.interpolation) == expected
    assert (actual.height, actual.crop_rounding) == (actual.width, "down")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, -0.6),
        ({"image_mean": [0, 0.1, 0.2], "image_std": 0.1}, [2, 1, 0]),
        ({"do_normalize": False}, 0.2),
        ({"do_rescale": False, "image_mean": 1, "image_std": 2}, 25),
        ({"rescale_factor": 0.5}, 50),
        ({"do_rescale": False, "do_normalize": False}, 51),
    ],
)
def test_processor_normalisation(tmp_path, settings, expected):
    actual = load_preprocess(tmp_path, **settings)
    np.testing.assert_allclose(
        (51 - actual.get_means()) * actual.compute_gains(), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("filename", "key", "value"),
    [
        ("preprocessor_config.json", "do_resize", False),
        ("preprocessor_config.json", "resample", 4),
        ("preprocessor_config.json", "size", {"height": 64, "width": 64}),
        ("preprocessor_config.json", "image_std", [1, 0, 1]),
        ("config.json", "hidden_act", "gelu"),
        ("config.json", "num_channels", 4),
        ("config.json", "depths", [1]),
        ("config.json", "id2label", {"1": "cat"}),
    ],
)
def test_an_unsupported_setting_is_reported(tmp_path, filename, key, value):
    update_json_file(write_tiny_resnet(tmp_path) / filename, **{key: value})
    with pytest.raises(ModelError, match=f": {filename}: {key}"):
        load_model_from_path(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depths": [2, 2]}, "lacks resnet.encoder.stages.0.layers.1"),
        ({"depths": [1, 1]}, "has resnet.encoder.stages.1.layers.1"),
        ({"id2label": {"0": "cat", "1": "dog"}}, r"classifier.1.weight has shape \(10, 64\)"),
    ],
)
def test_weights_must_match_the_configuration(tmp_path, changes, message):
    update_json_file(write_tiny_resnet(tmp_path) / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        load_model_from_path(tmp_path)


@pytest.mark.parametrize("filename", ["preprocessor_config.json", "model.safetensors"])
def test_corrupt_and_missing_files_are_reported(tmp_path, filename):
    path = write_tiny_resnet(tmp_path) / filename
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ModelError, match=f"{filename} is (corrupt|not valid)"):
        load_model_from_path(tmp_path)
    path.unlink()
    with pytest.raises(ModelError, match=f"{filename} is missing"):
        load_model_from_path(tmp_path)
