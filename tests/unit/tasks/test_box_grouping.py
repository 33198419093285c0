import numpy as np
import pytest

from framelane_server.tasks import box_grouping
from tests.support.tiled_models import compute_overlap, group_greedily


@pytest.mark.parametrize("max_pair_count", [1, 2000, box_grouping._MAX_PAIRS_PER_ROUND])
@pytest.mark.parametrize("seed", range(3))
def test_groups_equal_those_of_a_plain_greedy_loop(monkeypatch, seed, max_pair_count):
    monkeypatch.setattr(box_grouping, "_MAX_PAIRS_PER_ROUND", max_pair_count)
    rng = np.random.default_rng(seed)
    # Integers give empty boxes, equal boxes and overlaps of exactly a half.
    corners = rng.integers(-20, 20, (200, 2))
    boxes = np.hstack([corners, corners + rng.integers(0, 12, (200, 2))])
    classes = rng.integers(0, 3, 200)
    groups = group_greedily(
        range(200), lambda a, b: classes[a] == classes[b] and compute_overlap(*boxes[[a, b]]) >= 0.5
    )
    expected = {member: group[0] for group in groups for member in group}
    assert 20 < len(groups) < 180
    assert dict(enumerate(box_grouping.group_boxes(np.float32(boxes), classes))) == expected
