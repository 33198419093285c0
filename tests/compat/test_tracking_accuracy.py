"""Scores the tracker on two MOT15 sequences, with the metrics of the `trackers` library."""

import json
from pathlib import Path

import numpy as np

from framelane_server.video.tracker import NO_TRACK, Tracker
from tests.compat.tools import get_installed_path, run_program

FRAME_RATE = 25
# The HOTA and IDF1 of that library's ByteTrack, from the data's SOURCES.md.
REFERENCE_SCORES = {
    "TUD-Campus": (46.81, 60.31),
    "TUD-Stadtmitte": (52.83, 76.04),
    "combined": (51.44, 72.32),
}


def track_sequence(detections):
    """Return MOT rows for the rows of a det.txt."""
    tracker, rows = Tracker(), []
    for frame in np.unique(detections[:, 0]):
        boxes, scores = np.split(detections[detections[:, 0] == frame][:, 2:7], [4], axis=1)
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        classes = np.zeros(len(boxes))
        track_ids = tracker.assign_track_ids(corners, scores[:, 0], classes, frame / FRAME_RATE)
        for track_id, box in zip(track_ids, boxes, strict=True):
            if track_id != NO_TRACK:
                rows.append([frame, track_id, *box, 1, -1, -1, -1])
    return rows


def write_sequences(data, directory):
    for name in ("truth", "results"):
        (directory / name).mkdir(parents=True)
    for sequence in data.glob("tracking/*/"):
        truth = np.loadtxt(sequence / "gt.txt", delimiter=",")
        truth[:, 7] = 1  # The library reads this column as a class.
        results = track_sequence(np.loadtxt(sequence / "det.txt", delimiter=","))
        for name, rows in ("truth", truth), ("results", results):
            np.savetxt(directory / name / f"{sequence.name}.txt", rows, "%g", ",")
    return directory / "truth", directory / "results"


def test_hota_and_idf1_are_within_a_point_of_the_reference(data, tmp_path):
    python = get_installed_path("trackers/bin/python")
    program = Path(__file__).with_name("trackers_program.py")
    (scores,) = json.loads(run_program(python, program, *write_sequences(data, tmp_path)))
    for name, reference in REFERENCE_SCORES.items():
        assert min(np.subtract(scores[name], reference)) >= -1, scores
