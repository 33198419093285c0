"""How images are split into requests."""

import pytest

from framelane.batching import iterate_batches

MIB = 2**20


@pytest.mark.parametrize(
    ("sizes", "expected_counts"),
    [
        ([10] * 330, [16] * 16 + [32, 32, 10]),
        ([MIB] * 5, [4, 1]),
        ([10, 4 * MIB, 10], [1, 1, 1]),
        ([10] * 256 + [10, 4 * MIB, 10], [16] * 16 + [1, 1, 1]),
        ([10] * 256 + [3 * MIB] * 3, [16] * 16 + [2, 1]),
    ],
)
def test_requests_grow_in_a_long_job_but_stay_under_8_mib(sizes, expected_counts):
    assert list(map(len, iterate_batches(map(bytes, sizes), b""))) == expected_counts
