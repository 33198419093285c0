"""A Triton model repository: ONNX files for framelane, or equivalent Python models for Triton."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.model_directories import make_model, write_image_model, write_tensor_model

TYPES = {"BOOL": "?", "UINT8": "u1", "INT8": "i1", "INT64": "i8", "FP16": "f2", "FP32": "f4"}

CONFIGS = {
    "sums": """
        max_batch_size: 8
        version_policy { all {} }
        input { name: "A" data_type: TYPE_FP32 dims: 4 }
        input { name: "B" data_type: TYPE_INT32 dims: 4 }
        output { name: "SUM" data_type: TYPE_FP32 dims: 4 label_filename: "labels.txt" }
        output { name: "NEGATED" data_type: TYPE_INT32 dims: 4 }
        dynamic_batching { max_queue_delay_microseconds: 100 }
        parameters { key: "author" value { string_value: "test" } }
    """,
    "negate": """
        input { name: "X" data_type: TYPE_FP32 dims: [-1, 3] }
        output { name: "Y" data_type: TYPE_FP32 dims: [-1, 3] }
    """,
    "planes": """
        input { name: "X" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [3, 2, 2] }
        output { name: "Y" data_type: TYPE_FP32 dims: [3, 2, 2] }
    """,
    "types": "".join(
        f'input {{ name: "{name}" data_type: TYPE_{name} dims: 2 }}\n'
        f'output {{ name: "{name}_OUT" data_type: TYPE_{name} dims: 2 }}\n'
        for name in TYPES
    ),
    "colours": """
        max_batch_size: 8
        input { name: "IMAGE" data_type: TYPE_STRING dims: 1 }
        output { name: "CLASSES" data_type: TYPE_INT32 dims: 3 }
        output { name: "SCORES" data_type: TYPE_FP32 dims: 3 }
    """,
}


def create_sums_graph(version):
    nodes = [
        helper.make_node("Cast", ["B"], ["b"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["A", "b"], ["sum"]),
        helper.make_node("Mul", ["sum", "version"], ["SUM"]),
        helper.make_node("Neg", ["B"], ["NEGATED"]),
    ]
    floats, integers = ("f4", ["N", 4]), ("i4", ["N", 4])
    inputs, outputs = {"A": floats, "B": integers}, {"SUM": floats, "NEGATED": integers}
    return make_model(nodes, inputs, outputs, {"version": np.array(version, "f4")})


def create_negate_graph(*shape):
    spec = "f4", shape
    return make_model([helper.make_node("Neg", ["X"], ["Y"])], {"X": spec}, {"Y": spec})


def create_types_graph():
    return make_model(
        [helper.make_node("Identity", [name], [f"{name}_OUT"]) for name in TYPES],
        {name: (dtype, [2]) for name, dtype in TYPES.items()},
        {f"{name}_OUT": (dtype, [2]) for name, dtype in TYPES.items()},
    )


def write_colours_model(directory):
    """Write an image model whose scores are the means of red, green and blue."""
    node = helper.make_node("ReduceMean", ["pixels"], ["means"], axes=[2, 3], keepdims=0)
    graph = make_model([node], {"pixels": ("f4", ["N", 3, 8, 8])}, {"means": ("f4", ["N", 3])})
    extra_toml = 'labels = "labels.txt"\nprecision = "fp32"\nbatch_sizes = [4]\n'
    extra_toml += '[classification]\nactivation = "none"'
    write_image_model(directory, graph, extra_toml=extra_toml, width=8, height=8)
    (directory / "labels.txt").write_text("red\ngreen\nblue\n")
    return directory


def write_small_models(root):
    """Write two models that build quickly on a GPU."""
    write_colours_model(root / "colours")
    write_tensor_model(root / "sums", create_sums_graph(1), "max_batch_size = 4\nbatch_sizes = [4]")
    return root


def write_repository(root, *, python_backend=False):
    graphs = {"sums": [create_sums_graph(1), create_sums_graph(2)], "types": [create_types_graph()]}
    graphs |= {"negate": [create_negate_graph("rows", 3)], "planes": [create_negate_graph(3, 2, 2)]}
    if python_backend:
        graphs["colours"] = [None]
    else:
        write_colours_model(root / "colours")
    for name, versions in graphs.items():
        for version, graph in enumerate(versions, 1):
            directory = root / name / str(version)
            directory.mkdir(parents=True)
            if python_backend:
                shutil.copy(
                    Path(__file__).with_name("python_backend_model.py"), directory / "model.py"
                )
            else:
                onnx.save(graph, directory / "model.onnx")
        backend = "python" if python_backend else "onnxruntime"
        (root / name / "config.pbtxt").write_text(f'backend: "{backend}"\n{CONFIGS[name]}')
    (root / "sums/labels.txt").write_text("zero\none\ntwo\n")
    return root
