"""`framelane build` and `framelane profile`, run as subprocesses."""

import re
import subprocess
import sys
import tomllib

import numpy as np
import onnx
import pytest

from framelane import Client
from tests.support.harness import Server
from tests.support.model_directories import (
    create_arithmetic_graph,
    create_dynamic_shape_graph,
    write_echo_model,
    write_tensor_model,
)
from tests.support.reference import create_test_image, encode_image


@pytest.fixture
def run_command(tmp_path):
    """Return a function that runs a command in `tmp_path`, and returns its stdout and stderr."""

    def run_in_tmp_path(*arguments, device="cpu", status=0):
        command = [sys.executable, "-m", "framelane", *map(str, arguments)]
        command += ["--device", device, "--cache-dir", "cache"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process.stdout, process.stderr

    return run_in_tmp_path


def read_model_config(directory):
    return tomllib.loads((directory / "model.toml").read_text())


def parse_timing_table(output, title):
    """Return each row's milliseconds, by name."""
    section = output.partition(f"Share  {title}\n")[2].partition("\n\n")[0]
    rows = [line.split(maxsplit=2) for line in section.splitlines()]
    return {name: float(milliseconds) for milliseconds, _, name in rows}


def test_a_built_directory_is_served_with_its_settings_from_the_cache(
    run_command, tiny, tmp_path, device
):
    flags = "--batch-sizes", "2", "--workspace-mib", 256, "--optimisation-level", 1
    output, log = run_command("build", tiny, *flags, "--output", "new/built", device=device)
    assert "framelane serve new/built --cache-dir cache" in output
    assert ("ignores TensorRT's workspace_mib" if device == "cpu" else "Verified tiny") in log
    built = tmp_path / "new" / "built"
    assert read_model_config(built)["batch_sizes"] == [2]
    assert read_model_config(built)["build"] == {"workspace_mib": 256, "optimisation_level": 1}
    assert list(built.parent.iterdir()) == [built]

    options = "--cache-dir", tmp_path / "cache", "--frontends", 0
    with Server(built, *options, device=device) as server, Client(server.address) as client:
        (result,) = client.infer([create_test_image(90, 70)])
        assert re.fullmatch(r"class \d", result.classes[0].label)
        assert "batches of up to 2" in server.log
        assert "Building" not in server.log


def test_an_onnx_file_gets_a_model_toml_template_that_is_never_overwritten(run_command, tmp_path):
    onnx.save(create_dynamic_shape_graph(), tmp_path / "net.onnx")
    shapes = ["x=1x3x8x8:1x3x16x16:4x3x32x32", "x=1x3x64x64"]
    flags = "--max-batch-size", 4, "--shapes", shapes[0], "--shapes", shapes[1], "--debug-sync"
    output, _ = run_command("build", "net.onnx", *flags)
    path = tmp_path / "net" / "model.toml"
    assert "edit net/model.toml" in output
    written = read_model_config(path.parent)
    assert (written["task"], written["max_batch_size"]) == ("tensors", 4)
    assert "preprocess" not in written
    assert re.search(r"^# *mean\b", path.read_text(), re.MULTILINE)
    assert written["build"]["debug_sync"] is True
    assert [profile["x"]["most"] for profile in written["build"]["profiles"]] == [
        [4, 3, 32, 32],
        [1, 3, 64, 64],
    ]

    path.write_text("edited")
    assert "not saved" in run_command("build", "net.onnx", *flags)[1]
    assert "net already exists" in run_command("build", "net.onnx", "--output", "net", status=1)[1]
    assert path.read_text() == "edited"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("build absent", 1, "absent: no such directory"),
        ("build .", 1, "is a directory of models"),
        ("build image --batch-sizes 1,x", 2, "'x' is not a number"),
        ("build image --shapes x=1x3:4x3", 2, "is not INPUT=MIN:OPT:MAX"),
        ("build image --max-batch-size 4 --output new", 1, "batch_sizes must be [1]"),
        ("build plain --shapes aa=1x4 --output new", 1, "the nearest is a"),
        ("build image --output image/model.toml/new", 1, "cannot write to image/model.toml/new"),
        ("build image --precision int8 --output new", 1, "with --calibration-images"),
        ("build image --calibration-images plain", 2, "requires --output"),
        ("build image --calibration-images plain --output new", 1, "no readable image in plain"),
        ("profile image --batch-size 2", 1, "the model's largest is 1"),
        ("profile image image/model.toml", 1, "no readable image at image/model.toml"),
        ("profile image --dump image_flot", 1, "the nearest is image_float"),
        ("profile image --dump logits --output plain/model.toml", 1, "already exists"),
        ("profile plain --input a=plain/model.toml", 1, "is not a .npy file"),
    ],
)
def test_an_error_is_one_line_and_leaves_no_files(
    run_command, tmp_path, arguments, status, message
):
    write_echo_model(tmp_path / "image", width=4, height=4, batch=1)
    graph = onnx.load(path := tmp_path / "image/model.onnx")
    # A mean over the batch dimension prevents a rewrite for other batch sizes.
    graph.graph.node[-1].output[0] = "rows"
    graph.graph.node.append(onnx.helper.make_node("ReduceMean", ["rows"], ["logits"], axes=[0]))
    onnx.save(graph, path)
    write_tensor_model(tmp_path / "plain", create_arithmetic_graph())
    _, log = run_command(*arguments.split(), status=status)
    (line,) = [line for line in log.splitlines() if not re.search(" INFO | WARNING .*fixes", line)]
    assert line.startswith(f"framelane {arguments.split()[0]}: ")
    assert message in line
    assert {path.name for path in tmp_path.iterdir()} <= {"image", "plain", "cache"}


def test_profile_times_stages_and_layers_and_dumps_a_tensor(run_command, tiny, tmp_path, device):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "notes.txt").write_text("not an image")
    for name in ("JPEG", "PNG"):
        (tmp_path / "photos" / name).write_bytes(
            encode_image(create_test_image(300, 200), name, quality=98)
        )
    run_command("build", tiny, "--batch-sizes", 3, "--output", "built", device=device)
    flags = "--batch-size", 3, "--runs", 3, "--dump", "features"
    output, _ = run_command("profile", "built", *flags, "photos", device=device)
    assert "built: a batch of 3 images" in output
    stages, layers = parse_timing_table(output, "Stage"), parse_timing_table(output, "Layer")
    assert min(stages["Resize and normalise"], stages["Network and post-processing"]) > 0
    assert ("Copy to the device, and decode there" in stages) == (device == "cuda")
    assert len(layers) > 5
    assert layers.pop("Total") == pytest.approx(sum(layers.values()), abs=0.05)

    features = np.load(tmp_path / "features.npy")
    assert features.shape == (3, 64)
    assert features.min() >= 0 < features.max()  # They are means of a ReLU's output.
    np.testing.assert_allclose(features[[2, 1]], features[[0, 0]], atol=0.05 * features.max())


def test_profile_reads_input_tensors_from_files(run_command, tmp_path, device):
    write_tensor_model(tmp_path / "plain", create_arithmetic_graph(offset=1), "max_batch_size = 4")
    a = np.arange(12, dtype="f4").reshape(3, 4) * 2
    np.save(tmp_path / "a.npy", np.asfortranarray(a))
    flags = "--input", "a=a.npy", "--runs", 2, "--dump", "a_plus_b", "--output", "saved"
    output, _ = run_command("profile", "plain", *flags, device=device)
    assert "a (float32[3, 4]), b (int32[3, 4])" in output
    assert parse_timing_table(output, "Stage")["Network"] > 0
    assert set((np.load(tmp_path / "saved") - a).flat) == {0, 1}  # The synthetic `b`.
