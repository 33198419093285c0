"""Runs the examples in the docs, in the docs of release 0.1.0, and in examples/.

To cover a page, add it to FIXTURE_BY_PAGE. Its Python blocks run in order, as one program, in a
directory of sample files, with the default address replaced by the test server's. A block is
skipped if the line before it is `<!-- not run: REASON -->`.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import onnx
import pillow_heif
import pytest
from PIL import Image

from framelane import Client
from tests.support.clients import SAMPLE_IMAGES, create_multitask_server
from tests.support.harness import Server
from tests.support.model_directories import (
    create_dynamic_shape_graph,
    make_model,
    write_tensor_model,
)

ROOT = Path(__file__).parents[2]
RELEASED_DOCS = "tests/support/stored/docs"
FIXTURE_BY_PAGE = {
    "README.md": "server",
    "docs/guides/first-request.md": "server",
    "docs/guides/process-files.md": "every_task_server",
    "docs/reference/python.md": "every_task_server",
    f"{RELEASED_DOCS}/readme.md.txt": "server",
    f"{RELEASED_DOCS}/client.md.txt": "every_task_server",
}


def write_video(path, images):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=10, options={"qp": "0"})
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.pix_fmt = "yuv420p"
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        video.mux(stream.encode())


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    (directory / "photos").mkdir()
    names = ["cat.jpg", "dog.png", "photo.jpg", "street.jpg", "photos/a.jpg", "photos/b.jpg"]
    for name, image in zip(names, SAMPLE_IMAGES, strict=False):
        Image.fromarray(image).save(directory / name)
    pillow_heif.from_pillow(Image.fromarray(SAMPLE_IMAGES[0])).save(directory / "dog.heic")
    write_video(directory / "clip.mp4", SAMPLE_IMAGES)
    return directory


@pytest.fixture(scope="module")
def every_task_server(tmp_path_factory):
    with create_multitask_server(tmp_path_factory.mktemp("models")) as server:
        yield server


def run_python(*arguments, directory):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def read_code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(rf"(<!-- not run: .+? -->\n)?```{language}\n(?s:(.*?))```", text)
    return [code for skip_marker, code in blocks if not skip_marker]


def run_examples(page, server, directory):
    program = "\n".join(read_code_blocks(page, "python"))
    program = re.sub(r"(127\.0\.0\.1|localhost):8001", server.address, program)
    prelude = f"import framelane; framelane.DEFAULT_ADDRESS = {server.address!r}\n"
    return run_python("-c", prelude + program, directory=directory)


@pytest.mark.parametrize("page", FIXTURE_BY_PAGE)
def test_python_examples_run(page, sample_directory, request):
    output = run_examples(page, request.getfixturevalue(FIXTURE_BY_PAGE[page]), sample_directory)
    assert output
    assert "cannot read" not in output


def test_the_batch_job_resumes_without_duplicates(every_task_server, sample_directory, tmp_path):
    shutil.copytree(sample_directory / "photos", tmp_path / "photos")
    completed_record = {"file": "photos/a.jpg", "label": "from the first run"}
    output_path = tmp_path / "labels-0.jsonl"
    output_path.write_text(json.dumps(completed_record) + "\n")
    run_examples("docs/guides/process-files.md", every_task_server, tmp_path)
    first_record, second_record = map(json.loads, output_path.read_text().splitlines())
    assert first_record == completed_record
    assert second_record["file"] == "photos/b.jpg"


def create_constant_graph(input_size, row):
    """Return an image network whose output is `row` for every image."""
    axes = np.arange(2, row.ndim + 1)
    nodes = [
        onnx.helper.make_node("Flatten", ["image"], ["flat"]),
        onnx.helper.make_node("ReduceMean", ["flat"], ["mean"], axes=[1]),
        onnx.helper.make_node("Mul", ["mean", "zero"], ["zeros"]),
        onnx.helper.make_node("Unsqueeze", ["zeros", "axes"], ["offset"]),
        onnx.helper.make_node("Add", ["offset", "row"], ["y"]),
    ]
    inputs = {"image": ("f4", ["N", 3, input_size, input_size])}
    weights = {"zero": np.zeros(1, "f4"), "axes": axes, "row": row}
    return make_model(nodes, inputs, {"y": ("f4", ["N", *row.shape])}, weights)


@pytest.mark.parametrize(
    "page", ["docs/guides/serve-your-model.md", f"{RELEASED_DOCS}/models.md.txt"]
)
def test_model_toml_examples_serve(page, tmp_path):
    classifier_toml, detector_toml, tensor_toml = read_code_blocks(page, "toml")
    anchors = np.zeros((6, 8400), "f4")
    anchors[:4] = [[320], [320], [160], [320]]  # Centre x, centre y, width and height.
    anchors[4, 0] = 0.9
    for name, graph, model_toml in (
        ("classifier", create_constant_graph(224, np.float32([-1, 3])), classifier_toml),
        ("detector", create_constant_graph(640, anchors), detector_toml),
    ):
        (directory := tmp_path / name).mkdir()
        onnx.save(graph, directory / "model.onnx")
        (directory / "labels.txt").write_text("cat\ndog\n")
        (directory / "model.toml").write_text(model_toml)
    directory = write_tensor_model(tmp_path / "tensors", create_dynamic_shape_graph())
    (directory / "labels.txt").write_text("red\ngreen\nblue\n")
    (directory / "model.toml").write_text(tensor_toml)

    image = np.zeros((320, 320, 3), np.uint8)
    with Server(tmp_path) as server, Client(server.address) as client:
        (classified,) = client.infer([image], "classifier")
        (detected,) = client.infer([image], "detector")
        outputs = client.infer_tensors({"x": np.ones((8, 3, 32, 32), "f4")}, "tensors")
    assert [entry.label for entry in classified.classes] == ["dog", "cat"]
    assert [(each.label, each.box) for each in detected.detections] == [
        ("cat", (120, 80, 200, 240))
    ]
    assert len(outputs["means"]) == 8
