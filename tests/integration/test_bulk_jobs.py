"""`framelane infer` with Parquet output, file lists and several processes."""

import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from framelane.commands.file_search import FileSearch
from tests.support.clients import COMMAND, PIPES, encode_png, find_example, run_cli
from tests.support.harness import Server, has_exited, wait_until
from tests.support.model_directories import write_embedding_model
from tests.support.zero_shot import compute_scores, write_zero_shot_model


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    write_embedding_model(directory / "embedder")
    write_zero_shot_model(directory / "zero-shot")
    with Server(directory) as server:
        yield server.address


@pytest.fixture(autouse=True)
def configure_command(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FRAMELANE_SERVER", address)
    monkeypatch.setenv("FRAMELANE_MODEL", "embedder")


def create_pixels(index):
    """The embedder returns these values, so each row identifies its image."""
    return np.random.default_rng(index).integers(0, 256, (4, 4, 3), np.uint8)


def write_images(count):
    Path("photos").mkdir(exist_ok=True)
    paths = [Path(f"photos/{index:04}.png") for index in range(count)]
    for index, path in enumerate(paths):
        path.unlink(missing_ok=True)
        path.write_bytes(encode_png(create_pixels(index)))
    return paths


def replace_with_fifo(path):
    """The command blocks at this file until the test writes to it."""
    path.unlink()
    os.mkfifo(path)


def test_a_killed_job_resumes_and_loses_and_repeats_nothing():
    paths = write_images(700)
    for index in 300, 600:  # Each follows more files than one connection has in flight.
        replace_with_fifo(paths[index])
    paths[5].write_bytes(b"damaged")
    arguments = "infer", "photos", "--output", "out.parquet"
    with subprocess.Popen([*COMMAND, *arguments, "--connections=1"], **PIPES) as process:
        with paths[300].open("wb") as fifo:
            time.sleep(1)  # The first part is then due.
            fifo.write(encode_png(create_pixels(300)))
        wait_until(Path("out.parquet/part-000000.parquet").exists)
        process.kill()
    stored_files = pq.read_table("out.parquet")["file"].to_pylist()
    assert 0 < len(stored_files) < 600
    assert str(paths[5]) not in stored_files

    write_images(700)
    for name in stored_files:
        Path(name).write_bytes(b"fails if it is sent again")
    process = run_cli(*arguments, "--processes=2")
    message = f"framelane infer: resuming: out.parquet has {len(stored_files)} rows\n"
    assert (process.returncode, process.stderr) == (0, message)
    table = pq.read_table("out.parquet").sort_by("file").to_pydict()
    assert table["file"] == list(map(str, paths))
    assert table["embedding"] == [create_pixels(index).ravel().tolist() for index in range(700)]


def test_the_guide_s_query_finds_the_nearest_image():
    paths = write_images(6)
    paths[4].write_bytes(encode_png(create_pixels(0) ^ 1))
    arguments = "--normalise", "--format", "parquet", "--output", "embeddings"
    assert run_cli("infer", "photos", *arguments).returncode == 0
    code = find_example("docs/guides/process-files.md", "import duckdb")
    output = subprocess.run([sys.executable, "-c", code], check=True, **PIPES).stdout
    assert output.startswith("[('photos/0000.png',), ('photos/0004.png',), ")


def test_processes_preserve_the_order_of_a_list_on_standard_input():
    paths = [*map(str, write_images(120)[::-1]), "missing.png"]
    arguments = "infer", "-", "--format=jsonl", "--normalise", "--processes=2"
    process = run_cli(*arguments, input="\n".join(paths))
    *records, last_record = map(json.loads, process.stdout.splitlines())
    assert [record["file"] for record in records] == paths[:-1]
    expected = np.array([create_pixels(index).ravel() for index in range(120)][::-1], float)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose([record["embedding"] for record in records], expected, atol=1e-6)
    assert (process.returncode, list(last_record)) == (1, ["file", "error"])


@pytest.mark.parametrize("victim", ["parent", "worker"])
def test_no_process_outlives_a_killed_one(victim):
    (path,) = write_images(1)
    replace_with_fifo(path)
    with subprocess.Popen([*COMMAND, "infer", path, "--processes=2"], **PIPES) as process:
        with path.open("wb"):
            children = psutil.Process(process.pid).children()
            for target in [process] if victim == "parent" else children:
                target.kill()
        _, errors = process.communicate()
    wait_until(lambda: all(map(has_exited, children)))
    expected_errors = {"parent": "", "worker": "a client process exited unexpectedly\n"}
    assert errors.removeprefix("framelane infer: ") == expected_errors[victim]


def test_a_failed_call_in_a_worker_is_one_line():
    process = run_cli("infer", *write_images(40), "--model=absent", "--processes=2")
    (line,) = process.stderr.splitlines()
    assert (process.returncode, "absent" in line) == (1, True)


def test_candidate_labels_are_scored_and_an_existing_file_is_kept():
    arguments = "infer", *write_images(1), "--model=zero-shot", "--output=out.jsonl"
    assert run_cli(*arguments, '--candidate-labels=w1, "w2 w3"').returncode == 0
    process = run_cli(*arguments)
    assert (process.returncode, "File exists" in process.stderr) == (2, True)
    classes = json.loads(Path("out.jsonl").read_text())["classes"]
    scores = compute_scores(create_pixels(0).ravel() - 128.0, ["w1", "w2 w3"])
    expected = dict(zip(["w1", "w2 w3"], scores, strict=True))
    assert {c["label"]: c["score"] for c in classes} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("data", "expected_paths"),
    [
        (b"a b.jpg\r\n\n-\n\xff.png", ["a b.jpg", "-", "\udcff.png"]),
        (b"line\nbreak.jpg\0b.jpg\r\0", ["line\nbreak.jpg", "b.jpg\r"]),
        (b"0123456.jpg\n" * 6000, ["0123456.jpg"] * 6000),
        (b"", []),
    ],
    ids=["lines", "nul", "long", "empty"],
)
def test_a_list_is_split_at_nul_or_at_line_breaks(monkeypatch, data, expected_paths):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert [path for path, _ in FileSearch(["-"], None)] == expected_paths
