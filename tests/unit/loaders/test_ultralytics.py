"""Metadata of current and older Ultralytics exports. tests/compat runs the library's own."""

import json

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from framelane_server.backends.output_checks import resolve_outputs
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.loaders.model_directory import write_model_directory
from framelane_server.model import ImageModelInfo
from framelane_server.tasks.detection import DetectionConfig
from tests.support.model_directories import make_model
from tests.support.model_loading import get_load_error, load_model_from_path
from tests.support.reference import create_test_image

METADATA = {"author": "Ultralytics", "task": "detect", "imgsz": [32, 64]}
METADATA["names"] = {0: "cat", 1: "dog", 2: "it's"}
DEFAULTS = {"min_score": 0.25, "max_detections": 1000}


def create_export(columns=7, image_shape=(1, 3, 32, 64), has_rows=False, **metadata):
    """Returns a head with a candidate for each 8 x 8 cell. It omits `metadata` that is None."""
    nodes = [
        make_node("Conv", ["images", "weight"], ["cells"], strides=[8, 8]),
        make_node("Reshape", ["cells", "shape"], ["logits"]),
        make_node("Sigmoid", ["logits"], ["fractions"]),
        make_node("Mul", ["fractions", "gains"], ["head"]),
        make_node("Transpose", ["head"], ["output0"], perm=[0, 2, 1] if has_rows else [0, 1, 2]),
    ]
    weights = {
        "weight": np.float32(np.random.default_rng(0).normal(0, 0.2, (columns, 3, 8, 8))),
        "shape": np.array([0, columns, -1]),
        "gains": np.float32([64, 32, 9, 9, *[1] * (columns - 4)])[:, None],
    }
    outputs = {"output0": ("f4", [image_shape[0], None, None])}
    model = make_model(nodes, {"images": ("f4", image_shape)}, outputs, weights)
    values = (METADATA | metadata).items()
    onnx.helper.set_model_props(model, {k: str(v) for k, v in values if v is not None})
    return model


def write_export(directory, **settings):
    onnx.save(create_export(**settings), directory / "best.onnx")
    return directory / "best.onnx"


def write_engine(directory, plan, **metadata):
    header = json.dumps(METADATA | metadata).encode()
    (directory / "best.engine").write_bytes(len(header).to_bytes(4, "little") + header + plan)
    return directory / "best.engine"


def test_labels_preprocessing_and_thresholds_are_the_librarys(tmp_path):
    model = load_model_from_path(write_export(tmp_path, image_shape=("N", 3, "H", "W")))
    preprocess = model.info.preprocess
    assert (model.info.labels, model.precision) == (("cat", "dog", "it's"), "auto")
    assert (preprocess.width, preprocess.height, preprocess.fit) == (64, 32, "letterbox")
    assert (preprocess.pad_value, preprocess.resizer, preprocess.std) == (114, "opencv", (255,))
    assert model.info.task.config == DetectionConfig(layout="yolov8", max_overlap=0.5, **DEFAULTS)


@pytest.mark.parametrize(
    ("export", "settings"),
    [
        ({"columns": 6, "has_rows": True}, {"layout": "end_to_end"}),  # Before the `end2end` key.
        ({"has_rows": True, "head": "RTDETRDecoder"}, {"layout": "rtdetr"}),
        (
            {"columns": 11, "task": "pose", "kpt_shape": [2, 2]},
            {"layout": "yolov8", "max_overlap": 0.5, "keypoint_shape": (2, 2)},
        ),
    ],
)
def test_the_layout_follows_the_metadata_and_the_shape(tmp_path, export, settings):
    task = load_model_from_path(write_export(tmp_path, **export)).info.task
    assert task.config == DetectionConfig(**settings, **DEFAULTS)


@pytest.mark.parametrize(
    ("export", "cause"),
    [
        ({"task": "ocr"}, "its task must be one of classify, detect,"),
        ({"names": None}, "its names is missing"),
        ({"names": "__import__('os')"}, "its names must be a label for each class index"),
        ({"names": "{" * 500}, "its names must be a label for each class index"),
        ({"names": {1: "a", 2: "b", 3: "c"}}, "must have the indices 0 to 2"),
        ({"names": {0: "a"}}, "has 1 labels, and 3 classes in output0"),
        ({"imgsz": [64, 64]}, "preprocessing makes each sample (3, 64, 64), unlike images"),
        ({"imgsz": 0}, "its imgsz must be a height and a width"),
        ({"task": "pose"}, "its kpt_shape is missing"),
        ({"task": "pose", "kpt_shape": [17, 3]}, "4 + classes + 51, anchors)"),
        ({"task": "segment"}, "detection.masks reads two outputs"),
        ({"args": {"nms": True}}, "unknown form, so omit nms=True"),
        ({"image_shape": (1, 10, 32, 64)}, "one float image of 1 or 3 channels"),
    ],
)
def test_an_export_that_cannot_be_served_fails_with_the_cause_and_a_remedy(tmp_path, export, cause):
    message = get_load_error(write_export(tmp_path, **export))
    assert cause in message
    assert "put it in a directory with a model.toml" in message


def test_other_files_and_directories_remain_tensor_models(tmp_path):
    onnx.save(create_export(), tmp_path / "model.onnx")
    for path in (write_export(tmp_path, author=None), tmp_path):
        assert not isinstance(load_model_from_path(path).info, ImageModelInfo)


@pytest.mark.parametrize(
    ("metadata", "shape", "layout"),
    [({}, (4, 7, 32), "yolov8"), ({"args": {"nms": True}}, (4, 300, 6), "end_to_end")],
)
def test_an_engine_keeps_its_batch_size_and_its_nms(tmp_path, metadata, shape, layout):
    signature = Signature(
        (TensorSpec("images", "float16", (4, 3, 32, 64)),),
        (TensorSpec("output0", "float16", shape),),
    )
    path = write_engine(tmp_path, b"plan", **metadata)
    model = load_model_from_path(path, read_plan_signature=lambda plan: signature)
    assert (model.network, model.batch_sizes, model.precision) == (b"plan", (4,), "fp32")
    assert (model.info.task.config.layout, model.info.labels[1]) == (layout, "dog")


@pytest.mark.gpu
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_an_engine_detects_what_its_onnx_file_does(tmp_path, is_dynamic):
    import cupy as cp

    from framelane_server.backends.tensorrt.library import TRT_LOGGER, trt
    from framelane_server.pipeline import Pipeline

    graph = create_export(image_shape=("N", 3, "H", "W") if is_dynamic else (2, 3, 32, 64))
    builder = trt.Builder(TRT_LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, TRT_LOGGER), builder.create_builder_config()
    assert parser.parse(onnx.shape_inference.infer_shapes(graph).SerializeToString())
    if is_dynamic:
        profile = builder.create_optimization_profile()
        profile.set_shape("images", (1, 3, 8, 8), (2, 3, 32, 64), (2, 3, 64, 128))
        config.add_optimization_profile(profile)
    path = write_engine(tmp_path, bytes(builder.build_serialized_network(network, config)))

    frames = [create_test_image(64, 32, seed) for seed in range(3)]
    with Pipeline(path, lanes=1, cache_dir=tmp_path) as pipeline:
        actual = pipeline.submit([*map(cp.asarray, frames)], top_k=1).on_host()
    reference = ReferenceEvaluator(create_export())
    for frame, score in zip(frames, actual.scores[:, 0], strict=True):
        (head,) = reference.run(None, {"images": np.float32(frame.transpose(2, 0, 1)[None] / 255)})
        assert score == pytest.approx(head[0, 4:].max(), abs=0.01)


def test_an_export_is_written_as_a_model_directory_that_loads_the_same(tmp_path):
    path = write_export(tmp_path, columns=11, task="pose", kpt_shape=[2, 2])
    model = resolve_outputs(load_model_from_path(path), tmp_path / "cache")
    (directory := tmp_path / "written").mkdir()
    write_model_directory(model, directory)
    written = load_model_from_path(directory)
    assert (written.info.task, written.info.labels) == (model.info.task, model.info.labels)
    assert (written.fingerprint, written.batch_sizes) == (model.fingerprint, None)
