"""The result types and `to_dict`, on messages that are built from known arrays."""

import base64
import dataclasses
import json
import math
import pickle

import cv2
import numpy as np
import pycocotools.mask
import pytest

from framelane import Box, Detection, Result
from framelane.base_client import build_request_fields
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.result_messages import encode_class_map, encode_mask, encode_tensor

RANDOM = np.random.default_rng(0)


def create_result(*predictions):
    return Result(pb.Result(predictions=predictions))


def round_trip_json(result):
    return json.loads(json.dumps(result.to_dict()))


@pytest.mark.parametrize(
    "mask",
    [
        RANDOM.random((5, 19)) > 0.5,
        np.ones((3, 8), bool),
        np.zeros((9, 1), bool),
        np.eye(4, dtype=bool),
    ],
)
def test_mask_is_decoded_and_serialised_as_coco_run_lengths(mask):
    result = create_result({"detections": [{"mask": encode_mask(mask, left=7, top=2)}]})
    (detection,) = result.detections
    assert detection.mask.dtype == bool
    assert np.array_equal(detection.mask, mask)
    assert detection.mask_origin == (7, 2)
    record = round_trip_json(result)["detections"][0]["mask"]
    assert (record["left"], record["top"]) == (7, 2)
    expected = pycocotools.mask.encode(np.asfortranarray(mask, np.uint8))
    assert pycocotools.mask.frPyObjects(record, *record["size"]) == expected


def test_mask_of_an_empty_box_is_an_empty_array():
    result = create_result({"detections": [{"mask": pb.Mask(width=0, height=4)}]})
    assert result.detections[0].mask.shape == (4, 0)
    assert result.to_dict()["detections"][0]["mask"]["counts"] == [0]


def test_attributes_that_do_not_apply_are_none_or_empty():
    result = create_result({"detections": [{"label": "cat", "score": 0.5, "right": 4}]})
    for detection in result.detections[0], Detection(0, "cat", 0.5, Box(0, 0, 4, 0)):
        assert detection == result.detections[0]
        assert detection.mask is detection.keypoints is detection.oriented_box is None
        assert detection.track_id is detection.mask_origin is None
        assert detection.steps == {}
        assert list(dataclasses.asdict(detection)) == ["index", "label", "score", "box"]
    for empty in result, Result(pb.Result(error={"code": 3, "message": "damaged"})):
        assert empty.segmentation is empty.depth is None
        assert (empty.tensors, empty.steps, empty.crops_truncated) == ({}, {}, False)
    assert empty.to_dict() == {"error": "damaged"}
    assert create_result({}).to_dict() == {"detections": []}


def test_keypoints_oriented_box_track_and_steps_survive_pickling():
    message = pb.Detection(
        keypoints=[1, 2, 0.5, 3, 4, 0.25],
        oriented_box={"centre_x": 20, "centre_y": 10, "width": 8, "height": 2, "angle": 0.5},
        track_id=0,
        steps={"kind": {"classes": [{"index": 2, "label": "pug", "score": 0.1}]}},
    )
    result = pickle.loads(pickle.dumps(create_result({"detections": [message]})))
    detection = pickle.loads(pickle.dumps(result.detections[0]))
    assert detection.keypoints.tolist() == [[1, 2, 0.5], [3, 4, 0.25]]
    assert detection.track_id == 0
    assert detection.steps["kind"].classes[0].label == "pug"
    corners = cv2.boxPoints(((20, 10), (8, 2), math.degrees(0.5)))
    assert np.allclose(sorted(detection.oriented_box.get_corners()), sorted(corners.tolist()))
    assert round_trip_json(result)["detections"][0] == {
        "index": 0,
        "label": "",
        "score": 0,
        "box": [0, 0, 0, 0],
        "keypoints": [[1, 2, 0.5], [3, 4, 0.25]],
        "oriented_box": [20, 10, 8, 2, 0.5],
        "track_id": 0,
        "steps": {"kind": {"classes": [{"index": 2, "label": "pug", "score": 0.1}]}},
    }


def test_maps_and_tensors_are_decoded_and_serialised():
    class_map = RANDOM.integers(298, 301, (4, 7))
    depth = RANDOM.random((4, 7)).astype(np.float16)
    tensor = RANDOM.integers(0, 9, (2, 3, 1))
    steps = {
        "scene": {"segmentation": encode_class_map(class_map)},
        "distance": {"depth": encode_tensor(depth)},
        "features": {"tensors": [encode_tensor(tensor, "y")]},
    }
    result = create_result({**steps["scene"], "steps": steps, "crops_truncated": True})
    assert np.array_equal(result.segmentation, class_map)
    assert np.array_equal(result.steps["distance"].depth, depth)
    assert np.array_equal(result.steps["features"].tensors["y"], tensor)
    assert result.crops_truncated
    assert "'y': <shape (2, 3, 1)>" in repr(result)

    record = round_trip_json(result)
    assert list(record) == ["segmentation", "steps", "crops_truncated"]
    runs = record["segmentation"]
    decoded_map = np.repeat(runs["run_classes"], runs["run_lengths"]).reshape(runs["size"])
    assert np.array_equal(decoded_map, class_map)
    for entry, expected in (
        (record["steps"]["distance"]["depth"], depth),
        (record["steps"]["features"]["tensors"]["y"], tensor),
    ):
        values = np.frombuffer(base64.b64decode(entry["base64"]), entry["dtype"])
        assert np.array_equal(values.reshape(entry["shape"]), expected)


def test_dictionary_of_several_regions_mirrors_the_attributes():
    regions = [{"detections": [{"score": score} for score in s]} for s in ([], [0.25], [0.5])]
    record = create_result(*regions).to_dict()
    assert [detection["score"] for detection in record["detections"]] == [0.5, 0.25]
    assert [len(prediction["detections"]) for prediction in record["predictions"]] == [0, 1, 1]
    assert create_result().to_dict() == {"predictions": []}


def test_unset_options_leave_the_model_defaults():
    assert build_request_fields("m")["outputs"] == pb.Outputs()
    outputs = build_request_fields("m", tile_size=0, tile_overlap=0, normalise=False)["outputs"]
    assert all(map(outputs.HasField, ["tile_size", "tile_overlap", "normalise"]))


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"candidate_labels": "cat"}, TypeError),
        ({"candidate_labels": []}, ValueError),
        ({"tile_size": -1}, ValueError),
    ],
)
def test_invalid_option_is_rejected_by_name(options, error_type):
    with pytest.raises(error_type, match=next(iter(options))):
        build_request_fields("m", **options)
