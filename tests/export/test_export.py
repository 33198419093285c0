"""Compares exports of small random models with Transformers and timm."""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest
import safetensors.numpy
from PIL import Image

from framelane import Client
from framelane_server.common.errors import ModelError
from framelane_server.graphs.fp16 import convert_to_fp16
from framelane_server.graphs.space_to_depth import apply_space_to_depth
from tests.support.harness import Server, has_exited, wait_until
from tests.support.model_loading import build_plan, load_model_from_path
from tests.support.reference import create_test_image
from tests.support.reference_libraries import (
    NEEDS_PYTORCH,
    compute_detections,
    compute_embeddings,
    compute_logits,
)

pytestmark = NEEDS_PYTORCH


def save_vit(directory):
    import transformers

    config = transformers.ViTConfig(
        image_size=32,
        patch_size=8,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        id2label={index: f"class {index}" for index in range(10)},
    )
    transformers.ViTForImageClassification(config).half().save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"size": 32}))


def save_timm(directory, num_classes=1000):
    import timm

    network = timm.create_model("test_resnet", num_classes=num_classes)
    config = {
        "architecture": "test_resnet",
        "num_classes": num_classes,
        "pretrained_cfg": {"input_size": [3, 64, 64], "crop_pct": 0.95},
    }
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    safetensors.numpy.save_file(weights, directory / "model.safetensors")


@pytest.fixture(scope="module", params=[save_vit, save_timm], ids=["vit", "timm"])
def directory(request, tmp_path_factory):
    import torch

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("export") / "net"
    request.param(directory)
    return directory


def infer_on_server(directory, images, **options):
    with (
        Server(directory, "--cache-dir", directory.parent / "cache") as server,
        Client(server.address) as client,
    ):
        return client.infer(images, **options)


def test_logits_match_the_library_at_any_batch_size(directory, device):
    images = [create_test_image(90 + 7 * seed, 110, seed) for seed in range(5)]
    expected = compute_logits(directory, [*map(Image.fromarray, images)])
    with (
        Server(directory, "--cache-dir", directory.parent / "cache", device=device) as server,
        Client(server.address) as client,
    ):
        results = client.infer(images[:1], logits=True) + client.infer(images[1:], logits=True)
    tolerance = 0.02 * np.abs(expected).max()
    np.testing.assert_allclose([result.logits for result in results], expected, atol=tolerance)


def test_labels_come_from_the_config_or_from_timm(directory):
    labels = load_model_from_path(directory).info.labels
    assert (len(labels), labels[0]) in [(10, "class 0"), (1000, "tench, Tinca tinca")]


def test_the_graph_is_valid_after_the_rewrites(directory):
    model = load_model_from_path(directory)
    graph, block_size = apply_space_to_depth(model.network) or (model.network, 1)
    assert block_size == (2 if len(model.info.labels) == 1000 else 8)
    onnx.checker.check_model(convert_to_fp16(graph), full_check=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_builds_the_graph(directory, precision, tmp_path):
    assert len(build_plan(load_model_from_path(directory), precision, tmp_path)) > 1000


def test_the_loading_process_never_imports_pytorch(directory, tmp_path):
    code = """if True:
        import pathlib, sys
        from framelane_server.loaders.loader import load_model
        from framelane_server.loaders.sources import ModelSource
        sys.modules.update(dict.fromkeys(sys.argv[3:]))
        print(load_model(ModelSource("net", sys.argv[1]), pathlib.Path(sys.argv[2])).info.labels)
        assert not sys.modules.get("torch")
    """
    command = [sys.executable, "-c", code, directory, tmp_path]
    exported = subprocess.check_output(command, text=True)
    cached = subprocess.check_output([*command, "torch", "timm", "transformers"], text=True)
    assert exported == cached == f"{load_model_from_path(directory).info.labels}\n"


def test_a_server_without_pytorch_exports_from_the_export_environment(
    tmp_path, monkeypatch, caplog
):
    save_timm(tmp_path / "net")
    monkeypatch.setenv(
        "FRAMELANE_EXPORT_SETUP", shlex.join(["ln", "-s", sys.prefix, str(tmp_path / "export")])
    )
    with monkeypatch.context() as patch, caplog.at_level("INFO"):
        patch.setitem(sys.modules, "torch", None)
        patch.setattr(sys, "prefix", str(tmp_path))
        patch.setattr(sys, "executable", "/bin/false")
        assert load_model_from_path(tmp_path / "net").info.labels[0] == "tench, Tinca tinca"
    for stage in ("importing PyTorch", "loading the weights with timm", "tracing the graph"):
        assert f"net: {stage}" in caplog.text


def test_incomplete_weights_are_rejected_in_one_line(directory, tmp_path):
    path = shutil.copytree(directory, tmp_path / "net") / "model.safetensors"
    weights = safetensors.numpy.load_file(path)
    weight_name = "fc.weight" if "fc.weight" in weights else "classifier.weight"
    del weights[weight_name]
    safetensors.numpy.save_file(weights, path, {"format": "pt"})
    with pytest.raises(
        ModelError, match=f"^[^\n]*export to ONNX failed: [^\n]*{weight_name}[^\n]*$"
    ):
        load_model_from_path(path.parent)
    assert [entry.suffix for entry in (tmp_path / "cache" / "exports").iterdir()] == [".lock"]


def test_the_exporter_exits_with_its_parent(directory, tmp_path):
    code = """if True:
        import pathlib, sys
        from framelane_server.loaders.loader import load_model
        from framelane_server.loaders.sources import ModelSource
        load_model(ModelSource("net", sys.argv[1]), pathlib.Path(sys.argv[2]))
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", code, directory, tmp_path], env=environment
    ) as parent:
        (exporter,) = wait_until(psutil.Process(parent.pid).children)
        wait_until(lambda: any("torch" in region.path for region in exporter.memory_maps()))
        exporter.suspend()
        parent.kill()
    wait_until(lambda: has_exited(exporter))


def save_dinov2(directory):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Dinov2Config(image_size=56, initializer_range=0.2, **sizes)
    transformers.Dinov2Model(config).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"size": 32, "crop_size": 28}))


def save_resnet_encoder(directory):
    import transformers

    transformers.ResNetModel(create_tiny_backbone()).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"size": 64}))


def create_tiny_backbone():
    import transformers

    sizes = {"embedding_size": 16, "hidden_sizes": [16, 16, 32, 32], "depths": [1] * 4}
    return transformers.ResNetConfig(out_features=["stage4"], **sizes)


@pytest.mark.parametrize(
    "save", [save_dinov2, save_resnet_encoder, functools.partial(save_timm, num_classes=0)]
)
def test_an_encoder_s_embedding_matches_the_library(tmp_path, save):
    save(tmp_path / "net")
    images = [create_test_image(90, 70 + 20 * seed, seed) for seed in range(3)]
    expected = compute_embeddings(tmp_path / "net", [*map(Image.fromarray, images)])
    actual = [result.embedding for result in infer_on_server(tmp_path / "net", images)]
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


@pytest.fixture(scope="module")
def detr_directory(tmp_path_factory):
    import torch
    import transformers

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("export") / "net"
    sizes = {
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    config = transformers.DetrConfig(
        backbone_config=create_tiny_backbone(),
        d_model=32,
        num_queries=9,
        num_labels=5,
        init_std=0.2,
        **sizes,
    )
    network = transformers.DetrForObjectDetection(config)
    for name, buffer in network.named_buffers():
        if name.endswith("bias"):  # Without these, padding would stay at zero by itself.
            buffer.normal_()
    network.save_pretrained(directory)
    processor = {"image_processor_type": "DetrImageProcessor", "size": 100, "max_size": 171}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def test_padded_detr_matches_the_library_s_unpadded_detections(detr_directory):
    images = [create_test_image(*size) for size in [(300, 200), (90, 400), (64, 64)]]
    expected = compute_detections(detr_directory, [*map(Image.fromarray, images)])
    results = infer_on_server(detr_directory, images, min_score=0)
    for image, result, rows in zip(images, results, expected, strict=True):
        rows[:, 2:] = rows[:, 2:].clip(0, image.shape[1::-1] * 2)
        actual = np.array([(item.index, item.score, *item.box) for item in result.detections])
        distances = np.abs((actual[:, None] - rows) * [1, 100, 1, 1, 1, 1]).max(axis=2)
        assert actual.shape == rows.shape
        assert distances.min(axis=0).max() < 0.2


def test_tensorrt_builds_detr(detr_directory, tmp_path):
    assert len(build_plan(load_model_from_path(detr_directory), "fp16", tmp_path)) > 1000
