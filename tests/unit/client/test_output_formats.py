"""The table, CSV, Parquet and drawings of each task, from messages with known contents."""

import base64
import csv
import io
import json

import duckdb
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from framelane import Result, VideoResult
from framelane.commands import parquet_format
from framelane.commands.annotation import draw_result, get_class_colour, is_drawable
from framelane.commands.common import UsageError
from framelane.commands.csv_format import CsvWriter
from framelane.commands.parquet_format import ParquetWriter
from framelane.commands.table_format import TableWriter
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.result_messages import encode_class_map, encode_mask, encode_tensor

WIDTH, HEIGHT = 200, 160
MASK = np.tri(60, 80, dtype=bool)
CLASS_MAP = np.repeat([[1, 300]], WIDTH // 2, axis=1).repeat(HEIGHT, axis=0)
DEPTH_MAP = np.tile(np.linspace(1, 9, WIDTH, dtype=np.float32), (HEIGHT, 1))
TENSOR = np.int64([[2**60 + 1, 2, 3]])
CAT = {"index": 2, "label": "=cat", "score": 0.5}
BOX = CAT | {"left": 20, "top": 40, "right": 100, "bottom": 100}
ORIENTED_BOX = {"centre_x": 100, "centre_y": 90, "width": 120, "height": 20, "angle": 0.5}
CLASSES = {"classes": [CAT, {"index": 0, "label": "dog", "score": 0.25}]}
EMBEDDING = {"embedding": np.float32([0.5, -1]).tobytes()}
MASKS = {"detections": [BOX | {"mask": encode_mask(MASK, 20, 40)}]}
KEYPOINTS = {"detections": [BOX | {"keypoints": [50, 70, 1, 80, 70, 0.25]}]}
ORIENTED = {"detections": [BOX | {"oriented_box": ORIENTED_BOX}]}
SEGMENTATION = {
    "segmentation": encode_class_map(CLASS_MAP),
    "classes": [CAT | {"index": 1}, {"index": 300, "label": "sky", "score": 0.5}],
}
DEPTH = {"depth": encode_tensor(DEPTH_MAP)}
TENSORS = {"tensors": [encode_tensor(TENSOR, "ids")]}
PLATES = {"detections": [BOX | {"label": "plate", "left": 60, "steps": {"text": TENSORS}}]}
OBJECTS = {"detections": [BOX, BOX | {"steps": {"kind": CLASSES, "plates": PLATES}}]}
ENSEMBLE = OBJECTS | {"steps": {"objects": OBJECTS, "vector": EMBEDDING}, "crops_truncated": True}


def create_result(prediction):
    return Result(pb.Result(predictions=[prediction]), 3)


def write_results(writer, *predictions):
    for index, prediction in enumerate(predictions):
        writer.write_result(f"{index}.jpg", create_result(prediction))
    writer.write_result("damaged.jpg", Result(pb.Result(error={"message": "damaged"})))
    writer.close()


def format_csv(*predictions):
    text = io.StringIO()
    write_results(CsvWriter(text.write), *predictions)
    return list(csv.DictReader(io.StringIO(text.getvalue())))


def draw_prediction(prediction):
    image = Image.new("RGB", (WIDTH, HEIGHT))
    draw_result(image, create_result(prediction))
    return np.asarray(image)


@pytest.mark.parametrize(
    ("prediction", "expected_text"),
    [
        (MASKS, f"=cat (mask of {MASK.sum()} pixels)"),
        (KEYPOINTS, "=cat (2 keypoints)"),
        (ORIENTED, "=cat (120x20 at 29 degrees)"),
        (SEGMENTATION, "AREA INDEX LABEL 0.jpg 0.5000 1 =cat 0.5000 300 sky"),
        (DEPTH, "200x160, from 1 to 9, median 5"),
        (TENSORS, "ids int64[1, 3]"),
        (ENSEMBLE, "100 =cat kind: 0.5000 2 =cat 0.2500 0 dog plates: 0.5000 2 60"),
        (ENSEMBLE, "vector: 2 0.5000 -1.0000 some detections exceeded the limit on crops"),
    ],
)
def test_the_table_summarises_each_output(prediction, expected_text):
    text = io.StringIO()
    write_results(TableWriter(text.write, []), prediction)
    assert expected_text in " ".join(text.getvalue().split())


@pytest.mark.parametrize(("prediction", "key"), [(MASKS, "mask"), (KEYPOINTS, "keypoints")])
def test_csv_has_a_detector_s_columns_although_the_first_file_has_no_detection(prediction, key):
    empty_row, row = format_csv({}, prediction)
    assert (empty_row["file"], empty_row[key], row["label"]) == ("0.jpg", "", "'=cat")
    assert json.loads(row[key]) == create_result(prediction).to_dict()["detections"][0][key]


def test_csv_has_oriented_boxes_and_tensors():
    (row,) = format_csv(ORIENTED)
    assert {name: float(row[name]) for name in ORIENTED_BOX} == ORIENTED_BOX
    (row,) = format_csv(TENSORS)
    assert base64.b64decode(json.loads(row["tensor"])["base64"]) == TENSOR.tobytes()


def test_csv_links_each_step_to_its_parent_detection():
    rows = format_csv(ENSEMBLE)
    assert [(row["step"], row["id"], row["parent_id"], row["label"]) for row in rows] == [
        ("objects", "0", "", "'=cat"),
        ("objects", "1", "", "'=cat"),
        ("kind", "2", "1", "'=cat"),
        ("kind", "3", "1", "dog"),
        ("plates", "4", "1", "plate"),
        ("text", "5", "4", ""),
        ("vector", "6", "", ""),
    ]
    assert json.loads(rows[-1]["details"]) == {"embedding": [0.5, -1]}
    assert {row["crops_truncated"] for row in rows} == {"1"}


@pytest.mark.parametrize(
    ("prediction", "expression", "expected"),
    [
        (CLASSES, "[label, classes[2].label, score::text]", ["=cat", "dog", "0.5"]),
        (CLASSES | EMBEDDING, "array_inner_product(embedding::float[2], [2, 3]::float[2])", -2),
        (MASKS, "list_sum(detections[1].mask.counts[2:-1:2])", MASK.sum()),
        (KEYPOINTS, "detections[1].keypoints[2]", {"x": 80, "y": 70, "score": 0.25}),
        (ORIENTED, "detections[1].oriented_box", ORIENTED_BOX),
        (SEGMENTATION, "segmentation.run_classes[:3]", [1, 300, 1]),
        (DEPTH, "depth.values", DEPTH_MAP.ravel().tolist()),
        (TENSORS, "tensors.ids", {"shape": [1, 3], "values": TENSOR[0].tolist()}),
        (
            ENSEMBLE,
            "[concat(s.name, s.parent_step, s.parent_detection) for s in steps]",
            ["objects", "kind01", "plates01", "text20", "vector"],
        ),
        (ENSEMBLE, "steps[4].tensors[1].data", TENSOR.tobytes()),
    ],
)
def test_duckdb_and_pandas_read_each_task(tmp_path, prediction, expression, expected):
    write_results(ParquetWriter(str(tmp_path), {}), prediction)
    query = f"select file, model_version, {expression} from '{tmp_path}/*.parquet'"
    with duckdb.connect() as database:
        assert database.sql(query).fetchall() == [("0.jpg", 3, expected)]
    assert pandas.read_parquet(tmp_path)["file"].tolist() == ["0.jpg"]


def test_parts_are_bounded_and_share_one_schema(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_format, "_MAX_BATCH_ROWS", 1)
    monkeypatch.setattr(parquet_format, "_MAX_PART_BYTES", 1)
    write_results(ParquetWriter(str(tmp_path), {}), {}, MASKS, KEYPOINTS)
    assert len({pq.read_schema(path).to_string() for path in tmp_path.iterdir()}) == 1
    assert [pq.read_metadata(path).num_rows for path in tmp_path.iterdir()] == [1, 1, 1]


def test_each_stored_row_is_claimed_once(tmp_path):
    writer = ParquetWriter(str(tmp_path), {})
    for path in "a", "a", "é\udcff":
        writer.write_result(path, create_result(EMBEDDING))
    writer.close()
    assert pq.read_table(tmp_path).schema.field("embedding").type == pa.list_(pa.float32(), 2)
    (tmp_path / ".part.tmp").write_bytes(b"PAR1 left by a killed process")
    writer = ParquetWriter(str(tmp_path), {})
    claims = list(map(writer.claim_stored_row, ["a", "b", "é\udcff", "a", "a"]))
    writer.close()
    assert claims == [True, False, True, True, False]
    assert [path.name for path in tmp_path.iterdir()] == ["part-000000.parquet"]


def write_frames(writer, name, frame_count):
    """Write frames whose track is confirmed after the first one, and then an image."""
    for index in range(frame_count):
        detection = BOX | ({"track_id": 7} if index else {})
        result = {"predictions": [{"detections": [detection]}]}
        message = pb.VideoResult(result=result, frame_index=index)
        writer.write_result(name, VideoResult(message, index / 4))
    write_results(writer, {"detections": [BOX]})


def test_frames_and_images_share_the_text_columns():
    table, text = io.StringIO(), io.StringIO()
    write_frames(TableWriter(table.write, ["a.mp4"], has_frames=True), "a.mp4", 2)
    header, _, frame_row, image_row = table.getvalue().splitlines()
    assert frame_row.split()[:4] == ["a.mp4", "1", "0.250", "0.5000"]
    assert header.index("LABEL") == frame_row.index("=cat (track 7)") == image_row.index("=cat")
    write_frames(CsvWriter(text.write, has_frames=True), "a.mp4", 2)
    rows = csv.DictReader(io.StringIO(text.getvalue()))
    assert [(row["frame_index"], row["timestamp"], row["track_id"]) for row in rows] == [
        ("0", "0.0", ""),
        ("1", "0.25", "7"),
        ("", "", ""),
    ]


@pytest.mark.parametrize(
    ("name", "expected_indices"), [("a.mp4", [0, 1, 2]), ("rtsp://camera", [0, 1, 0, 1, 2])]
)
def test_only_a_video_file_s_stored_frames_are_skipped(tmp_path, name, expected_indices):
    for frame_count in 2, 3:
        write_frames(ParquetWriter(str(tmp_path), {}, has_frames=True), name, frame_count)
    table = pq.read_table(tmp_path, filters=[("file", "=", name)])
    assert table["frame_index"].to_pylist() == expected_indices


def test_a_directory_that_cannot_be_resumed_is_rejected(tmp_path):
    settings = {"model": "a", "candidate_labels": ["cat"]}
    writer = ParquetWriter(str(tmp_path), settings)
    with pytest.raises(UsageError, match="another process"):
        ParquetWriter(str(tmp_path), settings)
    write_results(writer, CLASSES)
    with pytest.raises(UsageError, match="model='a', but this run has model='b'"):
        ParquetWriter(str(tmp_path), settings | {"model": "b"})
    writer = ParquetWriter(str(tmp_path), settings)
    with pytest.raises(UsageError, match="outputs differ"):
        writer.write_result("b.jpg", create_result(EMBEDDING))
    writer.close()
    (tmp_path / "part-000001.parquet").write_text("damaged")
    with pytest.raises(UsageError, match=r"cannot read .*part-000001"):
        ParquetWriter(str(tmp_path), settings)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UsageError, match=r"contains notes\.txt"):
        ParquetWriter(str(tmp_path), settings)


def test_a_mask_is_drawn_at_its_origin():
    is_coloured = draw_prediction(MASKS).any(axis=2)
    assert np.array_equal(is_coloured[43:97, 23:97], MASK[3:-3, 3:-3])
    assert not is_coloured[102:].any()


def test_only_confident_keypoints_are_drawn():
    pixels = draw_prediction(KEYPOINTS)
    assert (pixels[70, 50].any(), pixels[70, 80].any()) == (True, False)


def test_an_oriented_box_is_drawn_rotated_clockwise():
    pixels = draw_prediction(ORIENTED)
    offset_x, offset_y = round(60 * np.cos(0.5)), round(60 * np.sin(0.5))
    assert pixels[90 + offset_y - 1 : 90 + offset_y + 2, 100 + offset_x].any()
    assert not pixels[90 - offset_y - 1 : 90 - offset_y + 2, 100 + offset_x].any()


def test_maps_are_drawn_in_colour():
    pixels = draw_prediction(SEGMENTATION)
    for x, index in (0, 1), (-1, 300):
        assert np.allclose(pixels[0, x], np.multiply(get_class_colour(index), 110 / 255), atol=1)
    luminance = draw_prediction(DEPTH)[0, 10::20] @ [0.3, 0.59, 0.11]
    assert (np.diff(luminance) > 0).all()
    assert len(np.unique(draw_prediction({"depth": encode_tensor(0 * DEPTH_MAP)})[..., 0])) == 1


def test_an_ensemble_s_child_detections_are_drawn():
    assert draw_prediction(ENSEMBLE)[70, 60].tolist() == list(get_class_colour(2))
    predictions = ENSEMBLE, {}, EMBEDDING, TENSORS
    assert [is_drawable(create_result(p)) for p in predictions] == [True, True, False, False]
