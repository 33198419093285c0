"""Explicit loads and unloads, and the restoration of models on a new device."""

import asyncio
import shutil

import pytest

from framelane_server.common.errors import ModelError, NotFoundError, UnavailableError
from framelane_server.loaders.loader import load_model
from tests.support.fake_device_pool import (
    FakeDevicePool,
    truncate_file,
    write_marked_model,
)
from tests.unit.processes.test_device import run_in_event_loop, wait_until_async


@run_in_event_loop
async def test_an_unloaded_model_stays_unloaded_until_an_explicit_load(root):
    write_marked_model(root / "net", 1)
    async with FakeDevicePool(root) as pool:
        await pool.repository.load_model("net")
        assert pool.attempts == ["net/1"]
        await pool.repository.unload_model("net")
        assert pool.served == pool.marks == {}
        write_marked_model(root / "net", 2)
        await pool.assert_unchanged()
        assert pool.index == {"net/1": ("UNAVAILABLE", "unloaded")}
        await pool.repository.load_model("net")
        assert pool.served == {"net/1": 2}


@run_in_event_loop
async def test_an_explicit_load_rescans_retries_and_rejects_paths(root):
    write_marked_model(root / "net", 1)
    outside = write_marked_model(root.parent / "outside", 2)
    async with FakeDevicePool(root, poll_seconds=0) as pool:
        for name in ("../outside", str(outside), "net/../../outside", "", ".", "net\0"):
            with pytest.raises(NotFoundError):
                await pool.repository.load_model(name)
            await pool.repository.unload_model(name)
        truncate_file(write_marked_model(root / "new", 3) / "model.onnx")
        for _ in range(2):
            with pytest.raises(ModelError, match=r"cannot load new: model\.onnx"):
                await pool.repository.load_model("new")
        assert pool.attempts == ["net/1", "new/1", "new/1"]


@run_in_event_loop
async def test_a_model_that_crashes_the_device_is_loaded_only_twice(root):
    async def crash_device(_):
        raise UnavailableError("the device process exited")

    async with FakeDevicePool(write_marked_model(root / "net", 1)) as pool:
        pool.on_model_read = crash_device
        write_marked_model(root / "net", 2)
        await pool.wait_for_reason("net/1", "the device process exited")
        await pool.assert_unchanged()
        assert (len(pool.attempts), pool.served) == (3, {"net/1": 1})


@run_in_event_loop
async def test_a_new_device_never_restores_a_model_from_changed_files(root):
    async def load_on_new_device(source):
        restored_names.append(source.name)
        return load_model(source).info

    restored_names = []
    for name in ("same", "changed", "broken"):
        write_marked_model(root / name, 1)
    async with FakeDevicePool(root, poll_seconds=0) as pool:
        reload_task = asyncio.create_task(pool.repository.reload_lost_models())
        write_marked_model(root / "changed", 2)
        truncate_file(root / "broken/model.onnx")
        await pool.repository.restore_models(load_on_new_device)
        assert (restored_names, pool.reloading) == (["same"], {"changed", "broken"})
        await wait_until_async(lambda: not pool.reloading)
        assert pool.served == {"same/1": 1, "changed/1": 2}
        shutil.rmtree(root)
        await pool.repository.restore_models(load_on_new_device)
        with pytest.raises(ModelError, match="no model could be loaded"):
            await reload_task


@run_in_event_loop
async def test_a_changed_model_is_reloaded_even_if_the_new_device_crashes(root):
    write_marked_model(root / "net", 1)
    async with FakeDevicePool(root, poll_seconds=0) as pool:
        reload_task = asyncio.create_task(pool.repository.reload_lost_models())
        write_marked_model(root / "net", 2)
        publish_models = pool.publish_models

        async def cancel_restore_and_publish(*arguments):
            restore_task.cancel()
            await asyncio.sleep(0.01)
            await publish_models(*arguments)

        pool.publish_models = cancel_restore_and_publish
        restore_task = asyncio.create_task(pool.repository.restore_models(None))
        await pool.wait_until_serving({"net/1": 2})
        reload_task.cancel()
