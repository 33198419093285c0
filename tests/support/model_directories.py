"""Small ONNX graphs and model directories for tests."""

import json
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator


def make_model(nodes, inputs, outputs, weights=None):
    """Return an ONNX model. `inputs` and `outputs` map names to (dtype, shape)."""

    def make_value_infos(tensors):
        return [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
            )
            for name, (dtype, shape) in tensors.items()
        ]

    initializers = [
        onnx.numpy_helper.from_array(array, name) for name, array in (weights or {}).items()
    ]
    graph = helper.make_graph(
        nodes, "test", make_value_infos(inputs), make_value_infos(outputs), initializers
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def run_graph(graph, *inputs):
    """Return the first output, computed by ONNX's reference implementation."""
    return compute_graph_outputs(graph, *inputs)[0]


def compute_graph_outputs(graph, *inputs):
    feeds = {value.name: array for value, array in zip(graph.graph.input, inputs, strict=True)}
    return ReferenceEvaluator(graph).run(None, feeds)


def write_image_model(directory, graph, *, task="classification", extra_toml="", **preprocess):
    """Write an image model's directory. `preprocess` omits None, and `mean_image` is an array.

    `extra_toml` contains top-level keys, optionally followed by tables.
    """
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(graph, directory / "model.onnx")
    settings = {"fit": "stretch", "mean": 0, "std": 1}
    if preprocess.get("mean_image") is not None:
        np.save(directory / "mean.npy", preprocess.pop("mean_image"))
        settings |= {"mean": None, "mean_image": "mean.npy"}
    lines = ["format = 1", f'task = "{task}"', extra_toml, "[preprocess]"]
    lines += [
        f"{key} = {json.dumps(np.asarray(value).tolist())}"
        for key, value in (settings | preprocess).items()
        if value is not None
    ]
    (directory / "model.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return directory


def write_echo_model(
    directory,
    *,
    width,
    height,
    channels="rgb",
    layout="planar",
    dtype="float32",
    mask=False,
    extra_toml="",
    batch="N",
    **preprocess,
):
    """Write a model whose logits are its flattened input, followed by its flattened mask if any.

    `preprocess` becomes the `[preprocess]` table. The precision is FP32 unless `extra_toml` sets
    it. `mask` is True for a float32 mask, or the name of another dtype.
    """
    channel_count = 1 if channels == "grey" else 3
    shape = (channel_count, height, width) if layout == "planar" else (height, width, channel_count)
    inputs = {"image": (dtype, [batch, *shape])}
    if mask:
        inputs["mask"] = ("float32" if mask is True else mask, [batch, height, width])
    nodes = []
    for name in inputs:
        nodes.append(helper.make_node("Cast", [name], [f"{name}_float"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("Flatten", [f"{name}_float"], [f"{name}_flat"]))
    nodes.append(helper.make_node("Concat", [f"{n}_flat" for n in inputs], ["logits"], axis=1))
    size = (channel_count + bool(mask)) * height * width
    graph = make_model(nodes, inputs, {"logits": ("float32", [batch, size])})
    return write_image_model(
        directory,
        graph,
        extra_toml=extra_toml if "precision" in extra_toml else f'precision = "fp32"\n{extra_toml}',
        width=width,
        height=height,
        channels=channels,
        layout=layout,
        **preprocess,
    )


def write_tensor_model(directory, graph, extra_toml=""):
    """Write a tensor model's directory. `max_batch_size` in `extra_toml` enables batching."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(graph, directory / "model.onnx")
    (directory / "model.toml").write_text(
        f'format = 1\ntask = "tensors"\n{extra_toml}\n', encoding="utf-8"
    )
    return directory


def create_arithmetic_graph(batch="N", offset=0.0):
    """Return a graph with the inputs `a`, float32 (N, 4), and `b`, int32 (N, 4).

    `sum` is `a + b + offset`, float32 (N, 4), and `largest` is each row's maximum b, int32 (N,).
    """
    nodes = [
        helper.make_node("Cast", ["b"], ["b_float"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["a", "b_float"], ["a_plus_b"]),
        helper.make_node("Add", ["a_plus_b", "offset"], ["sum"]),
        helper.make_node("ReduceMax", ["b"], ["largest"], axes=[1], keepdims=0),
    ]
    inputs = {"a": ("float32", [batch, 4]), "b": ("int32", [batch, 4])}
    outputs = {"sum": ("float32", [batch, 4]), "largest": ("int32", [batch])}
    return make_model(nodes, inputs, outputs, {"offset": np.full(4, offset, np.float32)})


def create_dynamic_shape_graph():
    """Map `x`, float32 (N, 3, H, W), to `doubled`, of the same shape, and `means`, (N, 3)."""
    nodes = [
        helper.make_node("Add", ["x", "x"], ["doubled"]),
        helper.make_node("ReduceMean", ["x"], ["means"], axes=[2, 3], keepdims=0),
    ]
    image = ("float32", ["N", 3, "H", "W"])
    return make_model(nodes, {"x": image}, {"doubled": image, "means": ("float32", ["N", 3])})


def create_nonzero_graph():
    """Map `x`, float32 (length,), to `indices`, int64 (1, count), of data-dependent size."""
    node = helper.make_node("NonZero", ["x"], ["indices"])
    return make_model([node], {"x": ("float32", ["length"])}, {"indices": ("int64", [1, "count"])})


def create_reshape_graph(width, height, outputs, batch="N"):
    """Split a flattened float32 image of shape (height, width, 3) into `outputs`, in order.

    `outputs` maps names to the shapes of one sample. Trailing values are ignored.
    """
    nodes, weights, end = [helper.make_node("Flatten", ["image"], ["flat"])], {}, 0
    for name, shape in outputs.items():
        start, end = end, end + int(np.prod(shape))
        parts = {"start": [start], "end": [end], "axis": [1], "shape": [-1, *shape]}
        weights |= {f"{name}_{part}": np.array(values) for part, values in parts.items()}
        slice_inputs = [f"{name}_{part}" for part in ("start", "end", "axis")]
        nodes.append(helper.make_node("Slice", ["flat", *slice_inputs], [f"{name}_flat"]))
        nodes.append(helper.make_node("Reshape", [f"{name}_flat", f"{name}_shape"], [name]))
    assert end <= height * width * 3
    output_specs = {name: ("float32", [batch, *shape]) for name, shape in outputs.items()}
    return make_model(
        nodes, {"image": ("float32", [batch, height, width, 3])}, output_specs, weights
    )


EMBEDDER_OUTPUTS = {"none": (48,), "first": (6, 8), "mean": (6, 8), "spatial_mean": (8, 2, 3)}


def write_embedding_model(directory, pooling="none", *, normalise=False, extra_toml=""):
    """Write an FP32 model that reshapes 4 × 4 RGB (0 to 255) to `EMBEDDER_OUTPUTS[pooling]`."""
    table = f'[embedding]\npooling = "{pooling}"\nnormalise = {json.dumps(normalise)}'
    graph = create_reshape_graph(4, 4, {"features": EMBEDDER_OUTPUTS[pooling]})
    extra_toml = f'precision = "fp32"\n{extra_toml}\n{table}'
    return write_image_model(directory, graph, task="embedding", extra_toml=extra_toml)


def create_detector_graph(
    layout, width=32, height=32, classes=3, candidates=40, seed=0, mask=False
):
    """Return a seeded detection head for planar RGB from 0 to 1. It ignores any mask.

    Its scores range from 0 to 1, and its boxes overlap often.
    """
    rng = np.random.default_rng(seed)
    nodes = [helper.make_node("Flatten", ["image"], ["flat"])]
    weights, outputs = {}, {}

    def add_output(name, columns, gains=None, transposed=False):
        size = 3 * height * width
        parameters = {
            "weight": rng.normal(0, 2 * size**-0.5, (size, candidates * columns)),
            "bias": rng.normal(0, 1, candidates * columns),
        }
        steps = [("MatMul", "weight", {}), ("Add", "bias", {}), ("Reshape", "shape", {})]
        if gains is not None:
            parameters["gains"] = np.array(gains)
            steps += [("Sigmoid", None, {}), ("Mul", "gains", {})]
        if transposed:
            steps.append(("Transpose", None, {"perm": [0, 2, 1]}))
        weights.update({f"{name}_{key}": array.astype("f4") for key, array in parameters.items()})
        weights[f"{name}_shape"] = np.array([-1, candidates, columns])
        previous = "flat"
        for index, (op_type, operand, attributes) in enumerate(steps, start=1):
            inputs = [previous, f"{name}_{operand}"] if operand else [previous]
            previous = name if index == len(steps) else f"{name}_{index}"
            nodes.append(helper.make_node(op_type, inputs, [previous], **attributes))
        shape = (columns, candidates) if transposed else (candidates, columns)
        outputs[name] = ("float32", ["N", *shape])

    if layout.startswith("detr"):
        add_output("logits", classes + (layout == "detr"))
        add_output("boxes", 4, [1, 1, 1, 1])
    else:
        score_count = classes + (layout == "yolov5")
        gains = [width, height, width, height, *[1] * score_count]
        add_output("output0", 4 + score_count, gains, transposed=layout == "yolov8")
    inputs = {"image": ("float32", ["N", 3, height, width])}
    if mask:
        inputs["mask"] = ("float32", ["N", height, width])
    return make_model(nodes, inputs, outputs, weights)


def write_detection_model(
    directory, layout, graph=None, *, classes=3, extra_toml="", detection="", **preprocess
):
    """Write an FP32 detector with the labels `class 0` and so on, whose input is pixels / 255.

    `detection` is extra TOML for `[detection]`. `graph` defaults to `create_detector_graph`, whose
    outputs `compute_network_outputs` reproduces. To set the outputs directly, pass a graph from
    `create_reshape_graph` and send the values as its input tensor.
    """
    graph = graph or create_detector_graph(layout, classes=classes)
    table = f'[detection]\nlayout = "{layout}"\n{detection}'
    outputs = json.dumps([value.name for value in graph.graph.output])
    extra_toml = (
        f'precision = "fp32"\nlabels = "labels.txt"\noutputs = {outputs}\n{extra_toml}\n{table}'
    )
    directory = write_image_model(
        directory, graph, task="detection", extra_toml=extra_toml, **{"std": 255} | preprocess
    )
    (directory / "labels.txt").write_text("".join(f"class {index}\n" for index in range(classes)))
    return directory


def compute_network_outputs(directory, *inputs):
    """Return every output of the directory's model, from ONNX's reference implementation."""
    return compute_graph_outputs(onnx.load(Path(directory) / "model.onnx"), *inputs)


def write_published_vit(
    directory, filename="model.onnx", *, batch="batch", external=False, **overrides
):
    """Write a Transformers repository whose ONNX file returns twice the mean of each channel."""
    nodes = [
        helper.make_node("ReduceMean", ["pixel_values"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["means", "weight"], ["logits"]),
    ]
    graph = make_model(
        nodes,
        {"pixel_values": ("float32", [batch, "num_channels", "height", "width"])},
        {"logits": ("float32", [batch, 3])},
        {"weight": 2 * np.eye(3, dtype=np.float32)},
    )
    config = {
        "architectures": ["ViTForImageClassification"],
        "model_type": "vit",
        "id2label": {"0": "red", "1": "green", "2": "blue"},
    }
    (directory / filename).parent.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config | overrides))
    (directory / "preprocessor_config.json").write_text(json.dumps({"size": 8}))
    onnx.save(
        graph,
        directory / filename,
        save_as_external_data=external,
        location="model.onnx_data",
        size_threshold=0,
    )
    return directory


def write_tiny_resnet(directory, seed=0, **overrides):
    """Write a random Transformers ResNet with a 64 × 64 input, and `class 0` to `class 9`.

    `overrides` are merged into config.json, which determines the shapes of the weights.
    """
    config = {
        "architectures": ["ResNetForImageClassification"],
        "model_type": "resnet",
        "embedding_size": 16,
        "hidden_sizes": [32, 64],
        "depths": [1, 2],
        "layer_type": "bottleneck",
        "downsample_in_first_stage": False,
        "id2label": {str(index): f"class {index}" for index in range(10)},
    } | overrides
    processor = {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": 64},
        "crop_pct": 0.875,
        "resample": 3,
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    weights = _generate_resnet_weights(config, np.random.default_rng(seed))
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    return directory


def _generate_resnet_weights(config, rng):
    weights = {}

    def add_convolution(path, in_channels, out_channels, kernel_size):
        std = (in_channels * kernel_size * kernel_size) ** -0.5
        shape = (out_channels, in_channels, kernel_size, kernel_size)
        weights[f"{path}.convolution.weight"] = rng.normal(0, std, shape)
        for part in ("weight", "running_var"):
            weights[f"{path}.normalization.{part}"] = rng.uniform(0.5, 1.5, out_channels)
        for part in ("bias", "running_mean"):
            weights[f"{path}.normalization.{part}"] = rng.normal(0, 0.1, out_channels)

    in_channels = config["embedding_size"]
    add_convolution("resnet.embedder.embedder", 3, in_channels, 7)
    for stage, out_channels in enumerate(config["hidden_sizes"]):
        for layer in range(config["depths"][stage]):
            path = f"resnet.encoder.stages.{stage}.layers.{layer}"
            strided = layer == 0 and (stage > 0 or config["downsample_in_first_stage"])
            if strided or in_channels != out_channels:
                add_convolution(f"{path}.shortcut", in_channels, out_channels, 1)
            if config["layer_type"] == "basic":
                shapes = [(in_channels, out_channels, 3), (out_channels, out_channels, 3)]
            else:
                hidden = out_channels // 4
                shapes = [(in_channels, hidden, 1), (hidden, hidden, 3), (hidden, out_channels, 1)]
            for index, shape in enumerate(shapes):
                add_convolution(f"{path}.layer.{index}", *shape)
            in_channels = out_channels
    weights["classifier.1.weight"] = rng.normal(0, in_channels**-0.5, (10, in_channels))
    weights["classifier.1.bias"] = rng.normal(0, 0.1, 10)
    return {name: array.astype(np.float32) for name, array in weights.items()}
