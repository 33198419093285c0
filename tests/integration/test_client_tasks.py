"""Detection, embedding and tensor models, through both clients and the command."""

import csv
import io
import json
import os
from dataclasses import astuple

import numpy as np
import pytest
from PIL import ExifTags, Image

from framelane import Client, FramelaneError, TensorSpec
from tests.support.clients import (
    CLIENT_CLASSES,
    SAMPLE_IMAGES,
    SPECIAL_CHARACTER_LABELS,
    create_multitask_server,
    encode_png,
    run_cli,
)

SMALL_IMAGE = np.ascontiguousarray(SAMPLE_IMAGES[0, ::16, ::16])
SPECIAL_CHARACTER_NAMES = ["=cmd|x.png", "-1.png", 'a,"b"\r\n\x1b\udcff.png', "é\u202f.png"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with create_multitask_server(tmp_path_factory.mktemp("models")) as server:
        yield server.address


@pytest.fixture(params=CLIENT_CLASSES)
def client(request, address):
    with request.param(address) as client:
        yield client


@pytest.fixture
def run_infer(address, tmp_path, monkeypatch):
    """Return a function that runs `framelane infer` beside `a.png`, and returns its stdout."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(encode_png(SAMPLE_IMAGES[0]))

    def run_command(model, *arguments):
        process = run_cli("infer", "--server", address, "--model", model, *arguments)
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout

    return run_command


@pytest.fixture(scope="module")
def detections(address):
    with Client(address) as client:
        return client.infer([SAMPLE_IMAGES[0]], "detr")[0].detections


def parse_csv(text):
    return list(csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC))


def test_models_are_described(client):
    models = {model.name: model for model in client.models()}
    assert {name: model.task for name, model in models.items()} == {
        "resnet50": "classification",
        "detr": "detection",
        "dinov2": "embedding",
        "adder": "tensors",
    }
    assert (models["dinov2"].embedding_size, models["dinov2"].versions) == (48, (1,))
    assert models["adder"].inputs[1] == TensorSpec("b", "int32", (-1, 4))


def test_an_embedding(client):
    (result,) = client.infer([SMALL_IMAGE], "dinov2", version=1, priority=1)
    np.testing.assert_array_equal(result.embedding, SMALL_IMAGE.ravel())
    assert (result.classes, result.detections, result.version) == ([], [], 1)
    with pytest.raises(FramelaneError, match="version"):
        client.infer([SMALL_IMAGE], "dinov2", version=2)


@pytest.mark.parametrize("method", ["map", "stream"])
def test_top_k_and_min_score_filter_detections(client, detections, method):
    def detect(**options):
        (result,) = getattr(client, method)([SAMPLE_IMAGES[0]], "detr", **options)
        return result.detections

    assert len(detections) > 5
    assert all(
        d.label == SPECIAL_CHARACTER_LABELS[d.index] and d.box.left <= d.box.right
        for d in detections
    )
    assert detect(top_k=2) == detections[:2]
    assert detect(min_score=(detections[2].score + detections[3].score) / 2) == detections[:3]


def test_tensors_in_any_layout_and_byte_order(client):
    a, b = np.arange(8, dtype=">f4").reshape(4, 2).T, np.arange(8, dtype="i4").reshape(2, 4)
    outputs = client.infer_tensors({"a": a, "b": b}, "adder")
    assert (outputs["sum"].tolist(), outputs["largest"].tolist()) == ((a + b).tolist(), [3, 7])
    assert outputs.version == 1
    assert list(client.infer_tensors({"a": a, "b": b}, "adder", outputs=["sum"])) == ["sum"]
    with pytest.raises(ValueError, match="numeric or boolean dtype"):
        client.infer_tensors({"a": ["text"]}, "adder")


def test_the_command_lists_models(address):
    lines = [
        " ".join(line.split())
        for line in run_cli("models", "--server", address).stdout.splitlines()
    ]
    assert "dinov2 embedding 1 4x4 48 values" in lines
    assert any(line.startswith("adder tensors 1 a float32[-1, 4], b int32") for line in lines)


def test_detections_in_every_format(run_infer, detections):
    (line,) = map(json.loads, run_infer("detr", "a.png", "--format=jsonl").splitlines())
    header, *csv_rows = parse_csv(run_infer("detr", "a.png", "--format=csv"))
    table = run_infer("detr", "a.png").splitlines()
    assert header == ["file", "score", "index", "label", "left", "top", "right", "bottom"]
    assert table[0].split() == ["FILE", "SCORE", "INDEX", "LEFT", "TOP", "RIGHT", "BOTTOM", "LABEL"]
    for detection, item, row, text in zip(
        detections, line["detections"], csv_rows, table[1:], strict=True
    ):
        index, label, score, box = astuple(detection)
        assert (item["index"], item["label"]) == (index, label)
        assert [item["score"], *item["box"]] == pytest.approx([score, *box], abs=1e-4)
        assert row[1:] == [item["score"], index, ["'=1+1", label, r"\x1b[2Jé"][index], *item["box"]]
        assert list(map(float, text[5:].split()[:6])) == pytest.approx(
            [score, index, *box], abs=0.51
        )
    assert {detection.index for detection in detections} == {0, 1, 2}


def test_a_file_without_detections_is_listed(run_infer):
    assert parse_csv(run_infer("detr", "a.png", "--min-score=1", "--format=csv"))[1:] == [
        ["a.png"] + [""] * 7
    ]
    assert "a.png  nothing detected" in run_infer("detr", "a.png", "--min-score=1")


def test_embeddings_in_every_format(run_infer, tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(SMALL_IMAGE))
    values = SMALL_IMAGE.ravel().tolist()
    line = json.loads(run_infer("dinov2", "a.png", "--format=jsonl"))
    assert line == {"file": "a.png", "embedding": values}
    assert parse_csv(run_infer("dinov2", "a.png", "--format=csv"))[1] == ["a.png", *values]
    assert f"48  {values[0]:7.4f}" in run_infer("dinov2", "a.png")


def test_special_characters_in_file_names_are_escaped(run_infer, tmp_path):
    for name in SPECIAL_CHARACTER_NAMES:
        os.link(tmp_path / "a.png", name)
    arguments = "--top-k=1", "--", *SPECIAL_CHARACTER_NAMES
    lines = run_infer("resnet50", "--format=jsonl", *arguments).splitlines()
    assert [json.loads(line)["file"] for line in lines] == SPECIAL_CHARACTER_NAMES
    names = [row[0] for row in parse_csv(run_infer("resnet50", "--format=csv", *arguments))[1:]]
    assert names == [
        "./=cmd|x.png",
        "./-1.png",
        r'a,"b"\r\n\x1b\udcff.png',
        SPECIAL_CHARACTER_NAMES[3],
    ]


def test_boxes_are_drawn_on_the_upright_image(run_infer, address):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (800, 600), "grey").save("rotated.png", exif=exif)
    (line,) = run_infer(
        "detr", "rotated.png", "--top-k=1", "--draw=out", "--format=jsonl"
    ).splitlines()
    left, top, right, bottom = json.loads(line)["detections"][0]["box"]
    with Image.open("out/rotated.jpg") as annotated:
        assert annotated.size == (600, 800)
        chroma = np.ptp(np.asarray(annotated), axis=2)
    middle = int(left + right) // 2
    assert chroma[int(bottom) - 1, middle] > 40
    assert chroma[int(top + bottom) // 2, middle] < 10


def test_drawing_overwrites_nothing(run_infer, tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("a.jpg", "deep/a.jpg"):
        Image.fromarray(SAMPLE_IMAGES[1]).save(name)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    run_infer("resnet50", ".", "--draw=out")
    run_infer("resnet50", "a.jpg", "--draw=.")
    assert len(run_infer("resnet50", ".", "--draw=out", "--format=jsonl").splitlines()) == 4
    assert before == {path: path.read_bytes() for path in before}
    annotated = sorted(
        str(path.relative_to(tmp_path / "out")) for path in tmp_path.glob("out/**/*.*")
    )
    assert annotated == [
        *("a-2-2.jpg", "a-2.jpg", "a-3.jpg", "a-4.jpg", "a.jpg", "deep/a-2.jpg", "deep/a.jpg")
    ]
