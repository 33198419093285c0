"""Measures the tracker's CPU time for a frame of moving objects, 5% of them undetected.

python -m benchmarks.tracking [OBJECT_COUNT]
"""

import sys
import time

import numpy as np

from framelane_server.video.tracker import Tracker

FRAME_COUNT = 600


def create_frames(object_count):
    """Return the arguments of `assign_track_ids` for each frame of a 1080p video."""
    rng, frames = np.random.default_rng(0), []
    origins, sizes = rng.uniform(0, (1920, 1080), (object_count, 2)), (60, 150)
    phases = rng.uniform(0, 2 * np.pi, (object_count, 2))
    for index in range(FRAME_COUNT):
        corners = origins + 200 * np.sin(phases + index / 60)
        boxes = np.hstack([corners, corners + sizes]) + rng.normal(0, 2, (object_count, 4))
        boxes = boxes[rng.random(object_count) > 0.05].astype(np.float32)
        scores = rng.uniform(0.4, 1, len(boxes)).astype(np.float32)
        frames.append((boxes, scores, np.zeros(len(boxes), np.int32), index / 30))
    return frames


def main():
    object_count = int(sys.argv[1]) if sys.argv[1:] else 20
    frames, durations = create_frames(object_count), []
    for _ in range(5):
        tracker, start = Tracker(), time.process_time()
        track_ids = {i for frame in frames for i in tracker.assign_track_ids(*frame) if i}
        durations.append((time.process_time() - start) / FRAME_COUNT)
    print(
        f"{min(durations) * 1e6:.0f} µs a frame; {len(track_ids)} tracks of {object_count} objects"
    )


if __name__ == "__main__":
    main()
