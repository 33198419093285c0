"""Loads Transformers and timm checkpoints without PyTorch."""

import json
import shutil

import numpy as np
import onnx
import pytest

from framelane_server.common.errors import ModelError
from framelane_server.graphs.inspection import get_dimensions, set_shape
from framelane_server.loaders.huggingface import export
from framelane_server.loaders.huggingface.export import run_exporter
from framelane_server.tasks.detection import DetectionConfig
from framelane_server.tasks.embedding import EmbeddingConfig
from tests.support.model_directories import (
    create_detector_graph,
    create_reshape_graph,
    run_graph,
    write_published_vit,
)
from tests.support.model_loading import load_model_from_path, update_json_file


@pytest.fixture
def directory(tmp_path):
    return write_published_vit(tmp_path / "net")


@pytest.fixture
def export_calls(directory, monkeypatch):
    """Replaces the exporter with a mock that returns the ONNX file. Lists the mock's calls."""
    graph, calls = (directory / "model.onnx").read_bytes(), []
    (directory / "model.onnx").unlink()
    (directory / "model.safetensors").write_bytes(b"weights")
    monkeypatch.setattr(export, "run_exporter", lambda *arguments: calls.append(arguments) or graph)
    return calls


def write_timm_config(directory, pretrained_cfg=None, **settings):
    config = {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": pretrained_cfg or {}}
    (directory / "config.json").write_text(json.dumps(config | settings))
    return directory


@pytest.mark.parametrize("filename", ["model.onnx", "onnx/model.onnx"])
def test_a_published_graph_is_served_with_the_settings_beside_it(tmp_path, filename):
    model = load_model_from_path(write_published_vit(tmp_path / "net", filename))
    assert (model.info.labels, model.precision) == (("red", "green", "blue"), "auto")
    assert get_dimensions(model.network.graph.input[0]) == [None, 3, 8, 8]
    assert run_graph(model.network, np.ones((2, 3, 8, 8), np.float32)).tolist() == [[2, 2, 2]] * 2


def test_a_published_graph_may_output_scores(directory):
    graph = onnx.load(directory / "model.onnx")
    graph.graph.node[-1].output[0] = "raw"
    graph.graph.node.append(onnx.helper.make_node("Sigmoid", ["raw"], ["logits"]))
    onnx.save(graph, directory / "model.onnx")
    update_json_file(directory / "config.json", problem_type="multi_label_classification")
    assert load_model_from_path(directory).info.task.activation == "none"


def test_a_utf_16_config_is_reported(directory):
    (directory / "config.json").write_text((directory / "config.json").read_text(), "utf-16")
    with pytest.raises(ModelError, match=r"config\.json is not UTF-8: it is UTF-16"):
        load_model_from_path(directory)


def test_a_published_graph_may_fix_its_batch_at_one(tmp_path):
    graph = load_model_from_path(write_published_vit(tmp_path / "net", batch=1)).network.graph
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"batch": 2}, "fixes the batch size"),
        ({"id2label": None}, "has 3 classes"),
        ({"architectures": ["ViTModel"]}, "has no output pooler_output"),
        ({"architectures": ["DetrForObjectDetection"]}, "must accept a float32 image and its mask"),
    ],
)
def test_an_incompatible_published_graph_is_skipped(tmp_path, caplog, changes, reason):
    with pytest.raises(ModelError, match="safetensors is missing, and pickled weights are never"):
        load_model_from_path(write_published_vit(tmp_path / "net", **changes))
    assert reason in caplog.text


def test_external_weights_must_be_inside_the_graph_s_directory(tmp_path, caplog):
    path = write_published_vit(tmp_path / "net", external=True) / "model.onnx"
    (path.parent / "model.onnx_data").rename(tmp_path / "data")
    graph = onnx.load(path, load_external_data=False)
    graph.graph.initializer[0].external_data[0].value = "../data"
    path.write_bytes(graph.SerializeToString())
    with pytest.raises(ModelError):
        load_model_from_path(path.parent)
    assert "outside its directory" in caplog.text


def test_the_extra_is_needed_only_until_the_export_is_cached(directory, export_calls, monkeypatch):
    monkeypatch.setattr(export, "_is_installed", lambda library: False)
    monkeypatch.setattr("sys.prefix", str(directory.parent))
    with monkeypatch.context() as patch:
        patch.setattr(export, "run_exporter", run_exporter)
        with pytest.raises(ModelError, match=r"^[^\n]*export extra[^\n]*$"):
            load_model_from_path(directory)
    graph = load_model_from_path(directory).network
    monkeypatch.setattr(export, "run_exporter", run_exporter)
    assert load_model_from_path(directory.rename(directory.with_name("moved"))).network == graph
    assert len(export_calls) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda directory: (directory / "model.safetensors").write_bytes(b"Weights"),
        lambda directory: update_json_file(directory / "config.json", hidden_act="relu"),
        lambda directory: update_json_file(directory / "preprocessor_config.json", size=16),
        lambda directory: next((directory.parent / "cache" / "exports").glob("?" * 32)).write_bytes(
            b"truncated"
        ),
    ],
    ids=["weights", "config", "size", "corruption"],
)
def test_an_export_is_repeated_once_after_a_change(directory, export_calls, change):
    load_model_from_path(directory)
    change(directory)
    assert load_model_from_path(directory).network == load_model_from_path(directory).network
    assert len(export_calls) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["OwlViTForObjectDetection"]}, "is OwlViT.*model.toml"),
        ({"architectures": ["BlipModel"], "text_config": {}}, "is BlipModel, not an image"),
        ({"problem_type": "ranking"}, "problem_type.*ranking"),
        ({"auto_map": {"AutoConfig": "code.Config"}}, "auto_map.*never run"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "perceiver"}, "image_processor_type is missing"),
    ],
)
def test_unsupported_models_are_rejected(directory, export_calls, changes, message):
    update_json_file(directory / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        load_model_from_path(directory)
    assert export_calls == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "image_processor_type is Donut"),
        ({"size": {"shortest_edge": 8}}, "size keeps each image's shape"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "size .*longest_edge"),
        ({"do_center_crop": True}, "crop_size is missing"),
        ({"size": [8, 10**6]}, "size must be two integers from 1 to 16384"),
        (
            {
                "image_processor_type": "ConvNextImageProcessor",
                "do_center_crop": True,
                "crop_size": 5,
            },
            "crop_size must be 8, or smaller by an even number",
        ),
        ({"image_processor_type": "PPLCNetImageProcessor", "crop_size": 299}, "crop_size must fit"),
        ({"do_pad": True, "pad_size": 9}, "pad_size must equal"),
    ],
)
def test_an_unsupported_processor_setting_is_reported(directory, settings, message):
    update_json_file(directory / "preprocessor_config.json", **settings)
    with pytest.raises(ModelError, match=f"preprocessor_config.json: {message}"):
        load_model_from_path(directory)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pretrained_cfg": {"crop_mode": "rrc"}}, "pretrained_cfg.crop_mode"),
        ({"pretrained_cfg": {"crop_pct": -1}}, "crop_pct"),
        ({"pretrained_cfg": {"crop_pct": 1e-9}}, "crop_pct"),
        ({"pretrained_cfg": {"interpolation": "hamming"}}, "interpolation"),
        ({"pretrained_cfg": {"input_size": [1, 8, 8]}}, "input_size"),
        ({"model_args": {"img_size": 32}}, "model_args.img_size"),
        ({"label_names": ["a"]}, "label_names"),
    ],
)
def test_an_unsupported_timm_setting_is_reported(directory, settings, message):
    with pytest.raises(ModelError, match=f"config.json: .*{message}"):
        load_model_from_path(write_timm_config(directory, **settings))


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ({}, "012"),
        ({"label_names": ["a", "b", "c"]}, "abc"),
        ({"label_names": {"0": "a", "2": "c"}}, "a1c"),
        ({"label_names": ["a", "b", "c"], "label_descriptions": {"b": "B"}}, "aBc"),
    ],
)
def test_timm_labels(directory, settings, labels):
    assert load_model_from_path(write_timm_config(directory, **settings)).info.labels == tuple(
        labels
    )


@pytest.mark.parametrize(
    ("problem_type", "activation"),
    [(None, "softmax"), ("multi_label_classification", "sigmoid"), ("regression", "none")],
)
def test_the_problem_type_decides_the_activation(directory, problem_type, activation):
    update_json_file(directory / "config.json", problem_type=problem_type)
    assert load_model_from_path(directory).info.task.activation == activation


def write_published_graph(directory, outputs):
    graph = create_reshape_graph(8, 8, outputs)
    set_shape(graph.graph.input[0], ["N", 3, 8, 8])
    onnx.save(graph, directory / "model.onnx")


def test_a_single_logit_uses_a_sigmoid(directory):
    write_published_graph(directory, {"logits": (1,)})
    update_json_file(directory / "config.json", id2label={"0": "spam"})
    assert load_model_from_path(directory).info.task.activation == "sigmoid"


@pytest.mark.parametrize(
    ("outputs", "name", "pooling"),
    [
        ({"last_hidden_state": (5, 4), "pooler_output": (4,)}, "pooler_output", "none"),
        ({"last_hidden_state": (5, 4)}, "last_hidden_state", "first"),
    ],
)
def test_a_published_encoder_returns_its_pooled_output(directory, outputs, name, pooling):
    write_published_graph(directory, outputs)
    update_json_file(directory / "config.json", architectures=["Dinov2Model"])
    info = load_model_from_path(directory).info
    assert (info.task.size, info.task.config, info.labels) == (
        4,
        EmbeddingConfig(pooling=pooling),
        (),
    )
    assert [spec.name for spec in info.outputs] == [name]


def test_a_timm_model_with_no_classifier_is_an_embedding(directory):
    task = load_model_from_path(write_timm_config(directory, num_classes=0)).info.task
    assert (task.size, task.config) == (3, EmbeddingConfig())


@pytest.fixture
def detr_directory(directory):
    graph = create_detector_graph("detr", mask=True)
    graph.graph.node[-1].output[0] = graph.graph.output[1].name = "pred_boxes"
    onnx.save(graph, directory / "model.onnx")
    update_json_file(directory / "config.json", architectures=["DetrForObjectDetection"])
    return directory


@pytest.mark.parametrize(
    "sizes", [{"size": 20, "max_size": 31}, {"size": {"shortest_edge": 20, "longest_edge": 31}}]
)
def test_detr_s_canvas_is_even_and_fits_either_orientation(detr_directory, sizes):
    update_json_file(detr_directory / "preprocessor_config.json", **sizes)
    info = load_model_from_path(detr_directory).info
    assert info.task.config == DetectionConfig(layout="detr", min_score=0.5, max_detections=40)
    assert info.preprocess.shape == (3, 32, 32)
    resized_sizes = [
        info.preprocess.compute_placement(*size)[:2] for size in [(620, 200), (200, 620), (99, 99)]
    ]
    assert resized_sizes == [(31, 10), (10, 31), (20, 20)]


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"max_height": 32}},
        {"pad_size": 40, "size": {"max_height": 32, "max_width": 32}},
        {"do_resize": False},
        {"image_processor_type": "YolosImageProcessor"},
    ],
)
def test_an_unsupported_detr_setting_is_reported(detr_directory, settings):
    update_json_file(detr_directory / "preprocessor_config.json", **settings)
    with pytest.raises(ModelError, match=f"preprocessor_config.json: {next(iter(settings))} "):
        load_model_from_path(detr_directory)


def test_weights_are_hashed_again_only_after_a_change(directory, export_calls, monkeypatch):
    monkeypatch.setattr(export, "_MIN_FILE_AGE_SECONDS", -1)
    load_model_from_path(directory)
    with monkeypatch.context() as patch:
        patch.delattr(export.hashlib, "file_digest")
        load_model_from_path(directory)
    # As `cp -p` or rsync would: the same size and modification time.
    weights, new = directory / "model.safetensors", directory / "new"
    new.write_bytes(b"Weights")
    shutil.copystat(weights, new)
    new.replace(weights)
    load_model_from_path(directory)
    assert len(export_calls) == 2
