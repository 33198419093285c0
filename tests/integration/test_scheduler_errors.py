"""What the scheduler logs when a lane fails."""

from tests.support.fake_device import FakeDeviceServer, FakeLane, get_result_tag


def test_a_failure_that_smaller_batches_avoid_is_logged_once(tiny, monkeypatch, caplog):
    run_batch = FakeLane.run_batch

    async def run_single_job(lane, batch, block):
        if len(batch) > 1:
            raise MemoryError("no memory for a batch")
        return await run_batch(lane, batch, block)

    monkeypatch.setattr(FakeLane, "run_batch", run_single_job)
    with FakeDeviceServer(tiny) as server:
        first = server.occupy_lane()
        call = server.infer(1, 2, 3, 4)
        server.wait_for_frames(queued=4)
        server.unblock_lanes()
        first.result()
        assert [get_result_tag(result) for result in call.result().results] == [1, 2, 3, 4]
    assert caplog.text.count("no memory for a batch") == 1
