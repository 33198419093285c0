"""Allocation in the shared-memory ring."""

import asyncio
import functools
import itertools
import os
import random

import pytest

from framelane_server.common.config import MIB
from framelane_server.common.memory import ALIGNMENT
from framelane_server.ipc.ring import Allocator, Ring, RingWriter


def run_in_event_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


async def yield_to_tasks():
    """Runs enough loop iterations for every runnable task to finish or block."""
    for _ in range(4):
        await asyncio.sleep(0)


async def start_allocations(allocator, *sizes):
    tasks = [asyncio.create_task(allocator.allocate(size)) for size in sizes]
    await yield_to_tasks()
    return tasks


def compute_gaps(allocations, start, end):
    edges = [
        start,
        *itertools.chain(*((offset, offset + size) for offset, size in sorted(allocations))),
        end,
    ]
    return [after - before for before, after in zip(edges[::2], edges[1::2], strict=True)]


@pytest.fixture
def ring():
    ring = Ring.create(partition_count=2, total_bytes=2 * MIB, max_frame_bytes=5 * MIB + 1)
    yield ring
    os.close(ring.fd)


@pytest.mark.parametrize("seed", range(20))
@run_in_event_loop
async def test_random_allocations_frees_and_cancellations(seed):
    rng, start, total = random.Random(seed), 300, 100
    allocator, allocations, waiters = Allocator(start, total), [], []
    for _ in range(400):
        # Several steps in one loop iteration let a cancellation race with a grant.
        for step in rng.choices(["allocate", "free", "cancel"], [4, 4, 2], k=3):
            if step == "allocate":
                size = rng.randint(1, rng.choice([5, 30, total]))
                waiters.append((asyncio.create_task(allocator.allocate(size)), size))
            elif step == "free" and allocations:
                allocator.free(*allocations.pop(rng.randrange(len(allocations))))
            elif step == "cancel" and waiters:
                rng.choice(waiters)[0].cancel()
        await yield_to_tasks()
        waiters = [(task, size) for task, size in waiters if not task.cancelled()]
        while waiters and waiters[0][0].done():
            task, size = waiters.pop(0)
            allocations.append((task.result(), size))
        gaps = compute_gaps(allocations, start, start + total)
        assert min(gaps) >= 0, "two allocations overlap, or one is out of bounds"
        assert not any(task.done() for task, _ in waiters), "a waiter was overtaken"
        assert not waiters or waiters[0][1] > max(gaps), "a waiter is blocked although it fits"

    for task, _ in waiters:
        task.cancel()
    for allocation in allocations:
        allocator.free(*allocation)
    (full_range,) = await start_allocations(allocator, total)
    assert full_range.result() == start


@run_in_event_loop
async def test_small_frames_wait_behind_a_large_one_until_it_is_cancelled():
    _, large, small = await start_allocations(Allocator(0, 10), 5, 10, 1)
    assert not small.done()
    large.cancel()
    await yield_to_tasks()
    assert small.result() == 5


@run_in_event_loop
async def test_space_granted_to_a_waiter_as_it_is_cancelled_goes_to_the_next():
    allocator = Allocator(0, 10)
    _, cancelled, following = await start_allocations(allocator, 10, 10, 10)
    allocator.free(0, 10)
    cancelled.cancel()
    await yield_to_tasks()
    assert cancelled.cancelled()
    assert following.result() == 0


@run_in_event_loop
async def test_front_ends_have_aligned_and_disjoint_partitions(ring):
    allocations = []
    for partition_index in range(ring.partition_count):
        writer = RingWriter(ring, partition_index)
        for size in (1, 257, MIB - 3 * ALIGNMENT, writer.max_frame_bytes):
            (task,) = await start_allocations(writer, size)
            allocations.append((task.result(), size))
            assert task.result() % ALIGNMENT == 0
            assert (task.result() + size <= ring.pinned_bytes) == (size <= MIB)
    assert min(compute_gaps(allocations, 0, os.fstat(ring.fd).st_size)) >= 0


@run_in_event_loop
async def test_a_full_overflow_area_blocks_only_large_frames(ring):
    writer = RingWriter(ring, 1)
    first, second, small = await start_allocations(writer, 3 * MIB, 3 * MIB, MIB)
    assert [task.done() for task in (first, second, small)] == [True, False, True]
    writer.free(first.result(), 3 * MIB)
    await yield_to_tasks()
    assert second.result() == first.result()


@run_in_event_loop
async def test_freeing_an_overflow_frame_returns_its_memory_and_preserves_its_neighbour(ring):
    writer, size = RingWriter(ring, 0), 2 * MIB + 1
    first, second = [await writer.allocate(size) for _ in range(2)]
    for offset in (first, second):
        writer.memory[offset : offset + size] = b"x" * size
    assert os.fstat(ring.fd).st_blocks * 512 >= 2 * size
    writer.free(first, size)
    with ring.map_memory() as reader:
        assert reader[second : second + size].count(b"x") == size
    writer.free(second, size)
    assert os.fstat(ring.fd).st_blocks * 512 < size
