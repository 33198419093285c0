"""How `JobQueue` forms batches."""

import itertools
import random

import pytest

from framelane_server.common.request import InferenceRequest
from framelane_server.scheduling.job_queue import JobQueue
from framelane_server.scheduling.jobs import Job, TensorRef

MAX_BATCH_SIZE, MAX_BYTES = 4, 1 << 20
LARGE_BYTES = MAX_BYTES // 2
_job_ids = itertools.count()


def create_jobs(count, *, call_id=None, size=1024, row_count=1, width=3, **fields):
    """Return (request, job) pairs. Without `call_id`, each belongs to a separate call."""
    inputs = {"size": size, "tensors": (TensorRef((row_count, width), 0),), "row_count": row_count}
    return [
        (InferenceRequest(call_id=call_id or -n, **fields), Job(n, **inputs))
        for n in itertools.islice(_job_ids, count)
    ]


def add_jobs(queue, items, now):
    for request, job in items:
        queue.add_jobs(request, [job], None, now)


def create_queue(*groups):
    queue = JobQueue(MAX_BATCH_SIZE, MAX_BYTES)
    for group in groups:
        add_jobs(queue, group, 0)
    return queue


def drain_queue(queue):
    return list(iter(lambda: [entry[:2] for entry in queue.pop_batch(1).entries], []))


def test_requests_no_larger_than_a_batch_run_in_order():
    calls = [create_jobs(3, call_id=n) for n in range(1, 5)]
    assert [*itertools.chain(*drain_queue(create_queue(*calls)))] == [*itertools.chain(*calls)]


def test_a_higher_priority_runs_first_and_lower_ones_fill_its_batch():
    low, default, high = create_jobs(4, priority=2**63), create_jobs(3), create_jobs(2, priority=1)
    assert drain_queue(create_queue(low, default, high)) == [
        high + default[:2],
        default[2:] + low[:3],
        low[3:],
    ]


def test_a_high_priority_backlog_does_not_starve_other_priorities():
    batches = drain_queue(
        create_queue(create_jobs(400, priority=1), create_jobs(400), create_jobs(400, priority=3))
    )
    priorities = [batch[0][0].priority for batch in batches[:80]]
    assert priorities.count(1) >= 68
    assert all({2, 3} <= set(priorities[start : start + 17]) for start in range(60))


def test_a_large_request_is_served_round_robin_with_small_ones():
    huge, small = create_jobs(400, call_id=1), create_jobs(2, call_id=2)
    queue = create_queue(huge)
    queue.pop_batch(1)
    add_jobs(queue, small, 1)
    batches = drain_queue(queue)
    assert batches[1][:2] == small
    assert [job for batch in batches for job in batch if job[0].call_id == 1] == huge[4:]
    assert {len(batch) for batch in batches[:-1]} == {MAX_BATCH_SIZE}


@pytest.mark.parametrize("backlog", [{"size": LARGE_BYTES}, {"row_count": 100}, {"width": 9}])
def test_a_small_job_overtakes_a_backlog_of_large_or_incompatible_jobs(backlog):
    small = create_jobs(1)
    assert drain_queue(create_queue(create_jobs(100, **backlog), small))[1] == small


def test_small_jobs_fill_the_remaining_capacity_of_a_large_jobs_batch():
    large, small = create_jobs(1, size=LARGE_BYTES), create_jobs(5)
    assert drain_queue(create_queue(large, small)) == [large + small[:3], small[3:]]


def test_unbatched_jobs_run_in_order_regardless_of_shape():
    queue, mixed = JobQueue(1, MAX_BYTES), create_jobs(2) + create_jobs(1, width=9) + create_jobs(1)
    add_jobs(queue, mixed, 0)
    assert drain_queue(queue) == [[job] for job in mixed]


@pytest.mark.parametrize("seed", range(20))
def test_each_job_is_dequeued_once_and_batches_respect_their_limits(seed):
    rng, queue = random.Random(seed), create_queue()
    arrival_times, removed_ids = {}, []

    def pop_and_check_batch(now):
        batch = queue.pop_batch(now)
        batch_jobs = [entry[1] for entry in batch.entries]
        assert all(entry[0].deadline <= now for entry in batch.expired_entries)
        assert all(entry[0].deadline > now for entry in batch.entries)
        waits = [batch.time - entry[-1] for entry in batch.entries]
        assert waits == [now - arrival_times[job.id] for job in batch_jobs]
        assert len({job.row_shapes for job in batch_jobs}) <= 1
        assert batch.sample_count == sum(job.row_count for job in batch_jobs)
        is_within_limits = (
            batch.sample_count <= MAX_BATCH_SIZE
            and sum(job.size for job in batch_jobs) <= MAX_BYTES
        )
        assert is_within_limits or len(batch_jobs) == 1
        assert batch_jobs or not queue.queued_jobs
        removed_ids.extend(entry[1].id for entry in batch.entries + batch.expired_entries)

    for now in range(300):
        new_jobs = create_jobs(
            rng.randrange(5),
            call_id=rng.randrange(4),
            size=rng.choice([1024, 1024, LARGE_BYTES, 2 * MAX_BYTES]),
            row_count=rng.choice([1, 1, 2, 3, 9]),
            width=rng.choice([3, 3, 5]),
            priority=rng.randint(1, 4),
            deadline=now + rng.choice([2, 20, 1000]),
        )
        add_jobs(queue, new_jobs, now)
        arrival_times |= {job.id: now for _, job in new_jobs}
        removed_ids.extend(
            filter(queue.cancel_job, rng.sample(list(arrival_times), min(2, len(arrival_times))))
        )
        assert queue.has_full_batch == (
            sum(e[3] for e in queue.queued_jobs.values()) >= MAX_BATCH_SIZE
        )
        if rng.random() < 0.7:
            pop_and_check_batch(now)
    while queue.queued_jobs:
        pop_and_check_batch(300)
    assert sorted(removed_ids) == list(arrival_times)
