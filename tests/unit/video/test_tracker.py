import numpy as np

from framelane_server.video.tracker import NO_TRACK, Tracker


def track_boxes(tracker, timestamp, *lefts, score=0.9):
    boxes = np.array([(left, 0, left + 100, 100) for left in lefts], float).reshape(-1, 4)
    return tracker.assign_track_ids(
        boxes, np.full(len(lefts), score), np.zeros(len(lefts)), timestamp
    )


def test_a_duplicate_detection_does_not_take_over_a_track():
    tracker = Tracker()
    assert track_boxes(tracker, 0.0, 0) == [1]
    assert track_boxes(tracker, 0.1, 0, 20) == [1, NO_TRACK]
    assert track_boxes(tracker, 0.2, 20) == [1]


def test_timestamps_predict_the_position_after_a_gap():
    tracker = Tracker()
    for index in range(10):
        track_boxes(tracker, index / 30, 10 * index)
    assert track_boxes(tracker, 1.0, 90, 300) == [NO_TRACK, 1]


def test_a_low_score_continues_a_track_and_a_lost_id_is_not_reused():
    tracker = Tracker()
    track_boxes(tracker, 0.0, 0)
    assert track_boxes(tracker, 0.1, 5, score=0.2) == [1]
    for index in range(2, 20):
        assert track_boxes(tracker, index / 10) == []
    assert [track_boxes(tracker, timestamp, 5) for timestamp in (2.0, 2.1)] == [[NO_TRACK], [2]]
