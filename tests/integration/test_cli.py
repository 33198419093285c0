"""The `framelane` command, run as a subprocess."""

import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import sys
import termios
import time
from importlib.metadata import version
from pathlib import Path

import pytest
from PIL import Image

from framelane import Client
from framelane.commands.load_generator import LoadGenerator, WorkerConfig
from framelane.encoding import encode_image_field
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.clients import COMMAND, PIPES, run_cli


def run_without_modules(modules, *arguments):
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules})); "
        "runpy.run_module('framelane', run_name='__main__')"
    )
    return subprocess.run([sys.executable, "-c", code, *arguments], **PIPES)


@pytest.fixture
def photos(server, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMELANE_SERVER", server.address)
    monkeypatch.chdir(tmp_path)
    for name in ("b.png", "a.JPG", "deep/c.webp", ".hidden.png", ".cache/d.png"):
        path = tmp_path / "photos" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (80, 60), "teal").save(path)
    (tmp_path / "photos/notes.txt").write_text("not an image")
    return tmp_path / "photos"


def test_the_table_shows_the_servers_result(server, photos):
    with Client(server.address) as client:
        first, second = client.infer([photos / "b.png"], top_k=2)[0].classes
    process = run_cli("infer", "photos/b.png", "--top-k", "2", "--model", "tiny")
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.splitlines() == [
        "FILE           SCORE  INDEX  LABEL",
        f"photos/b.png  {first.score:.4f}      {first.index}  {first.label}",
        f"              {second.score:.4f}      {second.index}  {second.label}",
    ]


@pytest.mark.usefixtures("photos")
def test_a_directory_is_searched_in_name_order():
    process = run_cli("infer", "photos", "--top-k=1")
    names = [line.split()[0] for line in process.stdout.splitlines()[1:]]
    assert (process.returncode, names) == (
        0,
        ["photos/a.JPG", "photos/b.png", "photos/deep/c.webp"],
    )


@pytest.mark.parametrize("invalid_path", ["photos/notes.txt", "missing.jpg", "photos/empty"])
def test_an_invalid_file_sets_the_exit_status_and_the_run_continues(photos, invalid_path):
    (photos / "empty").mkdir()
    process = run_cli("infer", invalid_path, "photos/b.png")
    (line,) = process.stderr.splitlines()
    assert invalid_path in line
    assert "photos/b.png" in process.stdout
    assert process.returncode == 1


def test_control_characters_in_file_names_are_escaped(photos):
    name = (photos / "b.png").rename("\x1b[2Jé\n\udcff.png")
    process = run_cli("infer", name, "\x1b[2J.jpg", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert r"\x1b[2J\xe9\n\udcff.png" in process.stdout
    assert r"\x1b[2J.jpg" in process.stderr
    assert "\x1b" not in process.stdout + process.stderr


@pytest.mark.usefixtures("photos")
@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_text"),
    [
        ([], 2, "serve or infer"),
        (["predict"], 2, "predict"),
        (["infer"], 2, "FILE"),
        (["infer", "photos", "--top-k", "0"], 2, "from 1"),
        (["infer", "photos", "--top-k", "101"], 1, "100"),
        (["infer", "photos", "--colour"], 2, "--colour"),
        (["infer", "photos", "--model", "absent"], 1, "absent"),
        (["infer", "photos", "--model", "\udcff"], 2, "--model"),
        (["infer", "photos", "--min-score", "nan"], 2, "0 to 1"),
        (["infer", "photos", "--server", "http://localhost"], 2, "HOST:PORT"),
        (["infer", "photos", "--server", "localhost:65536"], 2, "65535"),
        (["infer", "photos", "--draw", "photos/b.png"], 2, "cannot create the directory"),
        (["infer", "photos", "--ca-cert", "missing.pem"], 2, "cannot read missing.pem"),
        (["infer", "photos", "--ca-cert", "photos/notes.txt"], 2, "PEM"),
        (["infer", "photos", "--client-key", "photos/notes.txt"], 2, "both"),
        (["infer", "photos", "--token-file", "photos/notes.txt"], 2, "without spaces"),
        (["bench", "photos", "--model", "absent"], 1, "absent"),
        (["bench", "missing.jpg"], 1, "missing.jpg"),
        (["bench", "photos", "--rate", "1", "--concurrency", "1"], 2, "not allowed with"),
        (["bench", "photos", "--rate", "1,,2"], 2, "--rate"),
        (["bench", "photos", "--plot", "plot.txt"], 2, ".png"),
        (["serve", "--port", "many"], 2, "--port"),
    ],
)
def test_an_error_is_one_line(arguments, expected_status, expected_text):
    process = run_cli(*arguments)
    (line,) = process.stderr.splitlines()
    assert expected_text in line
    assert (process.returncode, process.stdout) == (expected_status, "")


@pytest.mark.usefixtures("photos")
def test_a_connection_error_explains_how_to_start_a_server():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        process = run_cli(
            "infer", "photos", "--server", f"127.0.0.1:{closed_port.getsockname()[1]}"
        )
    (line,) = process.stderr.splitlines()
    assert "framelane serve" in line
    assert process.returncode == 1


def test_connecting_to_the_metrics_port_suggests_the_grpc_port(server):
    process = run_cli("models", "--server", server.http_address)
    assert (process.returncode, "gRPC port" in process.stderr) == (1, True)


@pytest.mark.usefixtures("photos")
def test_a_broken_pipe_exits_silently():
    reader, writer = os.pipe()
    os.close(reader)
    process = run_cli("infer", "photos", stdout=writer)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, "")


def test_sigint_exits_silently(photos):
    os.mkfifo(photos / "slow")
    # A shell's background jobs, and so perhaps these tests, inherit an ignored SIGINT. Resetting
    # it in preexec_fn would fork this process's gRPC, which then logs to the command's stderr.
    command = ["env", "--default-signal=INT", *COMMAND, "infer", photos / "slow"]
    with subprocess.Popen(command, **PIPES) as process:
        with (photos / "slow").open("wb"):  # Blocks until the command opens the FIFO.
            process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (130, "")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--help"], "serve"),
        (["infer", "--help"], "--top-k"),
        (["bench", "--help"], "--rate"),
        (["models", "--help"], "--server"),
        (["--version"], f"framelane {version('framelane')}\n"),
    ],
)
def test_help_and_version_import_neither_grpc_nor_numpy(arguments, expected_text):
    process = run_without_modules(["grpc", "numpy", "framelane_server"], *arguments)
    assert (process.returncode, process.stderr) == (0, "")
    assert expected_text in process.stdout


def test_serve_without_its_dependencies_names_the_extra():
    process = run_without_modules(
        ["uvloop", "onnx", "PIL", "prometheus_client"], "serve", "--port=0", "--metrics-port=0"
    )
    (line,) = process.stderr.splitlines()
    assert ".[server]" in line
    assert process.returncode == 1


@pytest.mark.usefixtures("photos")
def test_a_full_disk_is_a_one_line_error():
    with Path("/dev/full").open("w") as full:
        process = run_cli("infer", "photos", stdout=full)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "No space left" in process.stderr


@pytest.mark.usefixtures("photos")
def test_a_terminal_shows_progress_and_the_output_does_not():
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    process = run_cli("infer", "photos", "missing.jpg", "--format=jsonl", stderr=terminal)
    os.close(terminal)
    terminal_output = b""
    with contextlib.suppress(OSError), os.fdopen(controller, "rb", buffering=0) as file:
        while data := file.read(4096):
            terminal_output += data
    assert b"0/4" in terminal_output
    assert b"\rframelane infer: missing.jpg" in terminal_output
    assert ["error" in json.loads(line) for line in process.stdout.splitlines()] == [0, 0, 0, 1]


def run_bench(*arguments):
    process = run_cli(
        "bench", "--seconds=0.5", "--warm-up-seconds=0.1", "--format=jsonl", *arguments
    )
    return process, list(map(json.loads, process.stdout.splitlines()))


@pytest.mark.usefixtures("photos")
def test_bench_sweeps_and_plots(server):
    before = server.get_metric("framelane_frames_total", status="OK")
    process, steps = run_bench(
        "photos", "--concurrency=1,3", "--processes=2", "--batch=2", "--plot=p.png"
    )
    served_count = server.get_metric("framelane_frames_total", status="OK") - before
    assert process.returncode == 0, process.stderr
    assert [(s["concurrency"], s["processes"], s["errors"]) for s in steps] == [
        (1, 1, 0),
        (3, 2, 0),
    ]
    assert all(0 < s["p50_ms"] <= s["p90_ms"] <= s["p99_ms"] <= s["max_ms"] for s in steps)
    assert 0 < sum(step["images_per_s"] * 0.5 for step in steps) <= served_count
    with Image.open("p.png") as plot:
        assert len(plot.getcolors(2**24)) > 10


def test_bench_excludes_errors_from_throughput(photos):
    (photos / "junk.jpg").write_text("junk")
    process, (step,) = run_bench("photos/junk.jpg", "--rate=20")
    assert (step["images_per_s"], step["p50_ms"], process.returncode) == (0, None, 1)
    assert 10 <= step["errors"] <= 12  # Warm-up requests may fail after the warm-up.
    assert "not an image" in process.stderr


def test_open_loop_latency_includes_the_generators_own_lag(server, photos):
    request = b"".join(encode_image_field(photos / "b.png", pb.InferRequest.IMAGES_FIELD_NUMBER))
    config = WorkerConfig(
        address=server.address,
        security={"tls": False, "token": None, "plain_text_token": False},
        connection_count=1,
        requests=[request],
        images_per_request=1,
        timeout=60,
        warm_up_seconds=0,
        measured_seconds=1,
        interval_seconds=0.125,
    )
    statistics = LoadGenerator(config).generate_load(start_time=time.monotonic() - 5)
    assert (len(statistics.latencies), statistics.errors) == (8, {})
    assert min(statistics.latencies) > 4
