"""Each TensorRT name that the GPU backend uses is in the bindings of TensorRT 10 and 11.

`make test` installs the bindings of 11, and `make test-compat` those of 10, which need an older
Python. They are installed without their shared libraries, and load with stubs.
"""

import ast
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compat.tools import get_installed_path

ROOT = Path(__file__).parents[4]
LIBRARIES = ("nvinfer", "nvinfer_plugin", "nvonnxparser")
INSTANCE_CLASSES = (
    "Builder",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "INetworkDefinition",
    "IOptimizationProfile",
    "ILayer",
    "ITensor",
    "ITimingCache",
    "OnnxParser",
    "Runtime",
)
STUBS = b"""
void createInferBuilder_INTERNAL() {} void createInferRefitter_INTERNAL() {}
void createInferRuntime_INTERNAL() {} void createNvOnnxParser_INTERNAL() {}
void createNvOnnxParserRefitter_INTERNAL() {} void getBuilderPluginRegistry() {}
void getNvOnnxParserVersion() {} void getPluginRegistry() {} void initLibNvInferPlugins() {}
"""
LIST_MEMBERS_SCRIPT = """
import importlib, json, sys
trt = importlib.import_module(sys.argv[1])
print(json.dumps({
    name: [*dir(value), value.__doc__] if isinstance(value, type) else []
    for name, value in vars(trt).items()
}))
"""


def list_class_members(module, python=sys.executable, **environment):
    """Return the member names of each class in `module`, followed by the class's docstring."""
    command = [python, "-c", LIST_MEMBERS_SCRIPT, module]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def iterate_non_rtx_nodes(node):
    """Yield the nodes under `node`, except those that run only `if IS_RTX`."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If | ast.IfExp) and ast.unparse(node.test).startswith("IS_RTX"):
        children = node.orelse if isinstance(node, ast.If) else [node.orelse]
    for child in children:
        yield from iterate_non_rtx_nodes(child)


@pytest.fixture(scope="module")
def source_nodes():
    """The syntax nodes of the TensorRT backend, and of any other module that uses `trt`."""
    sources = {path: path.read_text() for path in ROOT.glob("server/**/*.py")}
    return [
        node
        for path, text in sources.items()
        if path.parent.name == "tensorrt" or re.search(r"\btrt\b", text)
        for node in iterate_non_rtx_nodes(ast.parse(text))
    ]


@pytest.fixture(scope="module")
def rtx_members():
    if not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("no tensorrt_rtx")
    return list_class_members("tensorrt_rtx")


@pytest.fixture(params=[10, 11])
def binding_members(request, tmp_path):
    python, bindings = sys.executable, Path(sys.prefix, "tensorrt-11")
    if request.param == 10:
        bindings = get_installed_path("tensorrt-10")
        python = bindings / "bin/python"
    if not bindings.is_dir() or not shutil.which("cc"):
        pytest.skip("needs the bindings that `make test` installs, and a C compiler")
    for name in LIBRARIES:
        library = tmp_path / f"lib{name}.so.{request.param}"
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=STUBS, check=True)
    return list_class_members(
        "tensorrt_bindings", python, PYTHONPATH=str(bindings), LD_LIBRARY_PATH=str(tmp_path)
    )


def test_every_name_exists(source_nodes, rtx_members, binding_members):
    used_names = set()
    for node in source_nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner == "trt":
                used_names.add((node.attr, None))
            elif owner.startswith("trt.") and owner.count(".") == 1 and owner[4:].isidentifier():
                used_names.add((owner[4:], node.attr))
            elif owner != "self":
                # The GPU tests run these on TensorRT for RTX, whose classes identify the owner.
                used_names |= {
                    (class_name, node.attr)
                    for class_name in INSTANCE_CLASSES
                    if node.attr in rtx_members[class_name]
                }
    assert len(used_names) > 80
    missing = [
        (class_name, name)
        for class_name, name in used_names
        if class_name not in binding_members or (name and name not in binding_members[class_name])
    ]
    assert not missing


def test_every_callback_is_one_that_tensorrt_calls(source_nodes, binding_members):
    non_callbacks = {
        "allocate_buffer",
        "pop_last_error",
        "create_error",
        "reserve_buffer",
        "__init__",
    }
    callbacks = [
        (base[4:], method.name)
        for node in source_nodes
        if isinstance(node, ast.ClassDef)
        for base in map(ast.unparse, node.bases)
        if base.startswith("trt.")
        for method in node.body
        if isinstance(method, ast.FunctionDef) and method.name not in non_callbacks
    ]
    assert len(callbacks) >= 10
    for class_name, name in callbacks:
        assert name in binding_members[class_name] or re.search(
            rf"\b{name}[(,]", binding_members[class_name][-1]
        ), (class_name, name)
