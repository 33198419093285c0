"""How `ModelRepository` reacts to changes in real directories."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from framelane_server.common.errors import ModelError, StartupError
from framelane_server.loaders.sources import ModelSource
from framelane_server.repository import versions
from framelane_server.repository.scan import format_public_error
from tests.support.fake_device_pool import (
    STABILITY_SECONDS,
    FakeDevicePool,
    truncate_file,
    write_marked_model,
    write_network,
)
from tests.unit.processes.test_device import run_in_event_loop, wait_until_async


@run_in_event_loop
async def test_every_model_layout_is_served_and_a_failed_model_is_reported(root):
    write_marked_model(root / "flat", 1)
    write_marked_model(root / "versioned/9", 2)
    write_marked_model(root / "versioned/10", 3)
    (root / "versioned/011").mkdir()
    write_network(root / "triton/4/model.onnx", 4)
    write_network(root / "bare.onnx", 5)
    write_network(root / "flat.onnx", 6)
    truncate_file(write_marked_model(root / "broken", 7) / "model.onnx")
    async with FakeDevicePool(root) as pool:
        assert pool.served == {"flat/1": 1, "versioned/10": 3, "triton/4": 4, "bare/1": 5}
        assert all(served.items() <= pool.served.items() for served in pool.history)
        assert pool.index["versioned/9"] == ("UNAVAILABLE", "unloaded")
        state, reason = pool.index["broken/1"]
        assert state == "UNAVAILABLE"
        assert "model.onnx" in reason
        assert root.name not in reason
        await pool.assert_unchanged()


@run_in_event_loop
async def test_start_up_fails_without_a_required_model_or_with_a_name_conflict(root):
    valid, invalid = (
        write_marked_model(root / "a/valid", 1),
        write_marked_model(root / "b/broken", 2),
    )
    truncate_file(invalid / "model.onnx")
    (root / "b/empty").mkdir()
    for arguments, message in [
        ((valid, invalid), f"^{invalid}: "),
        ((invalid.parent,), f"no model could be loaded: {invalid}: "),
        ((valid.parent, f"valid={invalid}"), "2 models are named valid"),
    ]:
        with pytest.raises(StartupError, match=message):
            await FakeDevicePool(*arguments).__aenter__()


@run_in_event_loop
async def test_models_and_versions_are_added_and_removed_without_downtime(root):
    write_marked_model(root / "net/1", 1)
    async with FakeDevicePool(root) as pool:
        write_marked_model(root / "net/2", 2)
        await pool.wait_until_serving({"net/2": 2})
        write_marked_model(root / "net/2", 3)
        await pool.wait_until_serving({"net/2": 3})
        shutil.rmtree(root / "net/2")
        await pool.wait_until_serving({"net/1": 1})
        write_marked_model(root / "other", 4)
        await pool.wait_until_serving({"net/1": 1, "other/1": 4})
        shutil.rmtree(root / "net")
        await pool.wait_until_serving({"other/1": 4})
        assert len(pool.history) == 6
        assert list(pool.index) == ["other/1"]
        write_marked_model(root / "net", 5)
        await pool.wait_until_serving({"net/1": 5, "other/1": 4})


@run_in_event_loop
async def test_without_polling_only_a_rescan_detects_changes(root):
    async with FakeDevicePool(write_marked_model(root / "net", 1), poll_seconds=0) as pool:
        write_marked_model(root / "net", 2)
        await pool.assert_unchanged()
        pool.repository.request_rescan()
        await pool.wait_until_serving({"net/1": 2})


@run_in_event_loop
async def test_changes_to_the_version_policy_are_applied(root):
    for number in (1, 2, 3):
        write_network(root / f"net/{number}/model.onnx", number)
    config_path = root / "net/config.pbtxt"
    config_path.write_text("version_policy { latest { num_versions: 2 } }")
    async with FakeDevicePool(root) as pool:
        assert pool.served == {"net/2": 2, "net/3": 3}
        config_path.write_text("version_policy { specific { vers")
        await pool.wait_for_reason("net/3", "config.pbtxt")
        config_path.write_text("version_policy { specific { versions: [1, 3] } }")
        await pool.wait_until_serving({"net/1": 1, "net/3": 3})
        assert {len(served) for served in pool.history} == {2}


@run_in_event_loop
async def test_a_policy_that_changes_during_a_scan_is_applied_whole(root, monkeypatch):
    for number in (1, 2, 3):
        write_network(root / f"net/{number}/model.onnx", number)
    config_path = root / "net/config.pbtxt"
    config_path.write_text("version_policy { latest { num_versions: 2 } }")
    list_versions = versions.list_versions

    def write_config_during_scan(source):
        monkeypatch.setattr(versions, "list_versions", list_versions)
        first_version = list_versions(source)[1]
        config_path.write_text("version_policy { specific { versions: [1, 3] } }")
        return list_versions(source) | {1: first_version}

    async with FakeDevicePool(root, poll_seconds=0) as pool:
        monkeypatch.setattr(versions, "list_versions", write_config_during_scan)
        pool.repository.request_rescan()
        await pool.wait_until_serving({"net/1": 1, "net/3": 3})
        assert {len(served) for served in pool.history} == {2}


@run_in_event_loop
async def test_a_policy_that_stabilises_while_it_is_read_is_applied_whole(root, monkeypatch):
    for number in (1, 2, 3):
        write_network(root / f"net/{number}/model.onnx", number)
    config_path = root / "net/config.pbtxt"
    config_path.write_text("version_policy { latest { num_versions: 2 } }")
    list_versions, select_versions = versions.list_versions, versions.select_served_versions
    pending_configs = ["version_policy {", "version_policy { specific { versions: [1, 3] } }"]

    def write_config_and_list_versions(source):
        if pending_configs:
            config_path.write_text(pending_configs.pop(0))
        return list_versions(source)

    def select_versions_slowly(*arguments):
        time.sleep(2 * STABILITY_SECONDS)
        return select_versions(*arguments)

    async with FakeDevicePool(root, poll_seconds=0) as pool:
        monkeypatch.setattr(versions, "list_versions", write_config_and_list_versions)
        monkeypatch.setattr(versions, "select_served_versions", select_versions_slowly)
        pool.repository.request_rescan()
        await pool.wait_until_serving({"net/1": 1, "net/3": 3})
        assert {len(served) for served in pool.history} == {2}


@pytest.mark.parametrize("directory", ["net/1", "net/2"])
@run_in_event_loop
async def test_a_stalled_copy_is_loaded_once_and_retried_when_complete(root, directory):
    write_marked_model(root / "net/1", 1)
    async with FakeDevicePool(root) as pool:
        network_path = write_marked_model(root / directory, 2) / "model.onnx"
        content = truncate_file(network_path)
        await pool.wait_for_reason(directory, "model.onnx")
        await pool.assert_unchanged()
        assert pool.index["net/1"][0] == "READY"
        network_path.write_bytes(content)
        await pool.wait_until_serving({directory: 2})
        assert pool.history == [{"net/1": 1}, {directory: 2}]


@run_in_event_loop
async def test_start_up_skips_incomplete_versions(root):
    write_marked_model(root / "net/1", 1)
    write_network(root / "net/2/model.onnx", 2)  # Its model.toml has not been copied yet.
    truncate_file(write_marked_model(root / "net/3", 3) / "model.onnx")
    (root / "net/4").mkdir()
    partial_file = write_marked_model(root / "net/5", 5) / ".labels.txt.Xy12ab"
    partial_file.touch()
    async with FakeDevicePool(root / "net", poll_seconds=0) as pool:
        assert pool.served == {"net/1": 1}
        assert "no model.toml" in pool.index["net/2"][1]
        assert pool.index["net/5"] == ("UNAVAILABLE", "its files are still being written")
        partial_file.unlink()
        await pool.wait_until_serving({"net/5": 5})


@pytest.mark.parametrize(
    "name", [".model.toml.a1B2c3", "model.toml.6eF5b5da", "model.toml_.gstmp", "x.1f.partial"]
)
@run_in_event_loop
async def test_a_model_is_not_loaded_while_a_partial_file_exists(root, name):
    async with FakeDevicePool(write_marked_model(root, 1).rename(root.with_name("net"))) as pool:
        directory = root.with_name("net")
        (directory / name).touch()
        write_network(directory / "model.onnx", 2)
        await pool.assert_unchanged()
        (directory / name).unlink()
        await pool.wait_until_serving({"net/1": 2})


@run_in_event_loop
async def test_files_that_change_during_a_load_are_not_served(root):
    async def overwrite_model(_):
        pool.on_model_read = None
        write_marked_model(root / "net", 3)

    async with FakeDevicePool(write_marked_model(root / "net", 1)) as pool:
        pool.on_model_read = overwrite_model
        write_marked_model(root / "net", 2)
        await pool.wait_until_serving({"net/1": 3})
        assert len(pool.attempts) == 3
        assert {"net/1": 2} not in pool.history


@run_in_event_loop
async def test_only_the_files_that_a_model_reads_are_watched(root):
    directory = write_marked_model(root / "net", 1, '[output_labels]\nsum = "names/all"')
    (directory / "names").mkdir()
    (directory / "names/all").write_text("a\nb\nc\nd\n")
    save_options = {"save_as_external_data": True, "location": "w 1", "size_threshold": 0}
    write_network(directory / "model.onnx", 1, **save_options)
    async with FakeDevicePool(directory) as pool:
        (directory / "server.log").write_text("a line")
        await pool.assert_unchanged()
        (directory / "names/all").write_text("e\nf\ng\nh\n")
        await wait_until_async(lambda: len(pool.history) == 2)
        # As `cp -p` does, with the same size and modification time.
        before = (directory / "w 1").stat()
        (directory / "w 1").write_bytes(bytes(before.st_size))
        os.utime(directory / "w 1", ns=(before.st_atime_ns, before.st_mtime_ns))
        await pool.wait_until_serving({"net/1": 0})


@run_in_event_loop
async def test_a_kubernetes_symlink_swap_is_detected(root):
    for mark in (1, 2):
        write_marked_model(root / f"..{mark}/net", mark)
    (root / "..data").symlink_to("..1")
    (root / "net").symlink_to("..data/net")
    async with FakeDevicePool(root) as pool:
        (root / "..data_tmp").symlink_to("..2")
        (root / "..data_tmp").replace(root / "..data")
        shutil.rmtree(root / "..1")
        await pool.wait_until_serving({"net/1": 2})
        assert len(pool.history) == 2


@pytest.mark.parametrize("argument", ["", "flat", "net"])
@run_in_event_loop
async def test_an_unmounted_volume_unloads_nothing(root, argument):
    write_marked_model(root / "flat", 1)
    write_marked_model(root / "net/3", 2)
    async with FakeDevicePool(root / argument) as pool:
        history = list(pool.history)
        unmounted = root.rename(root.with_name("unmounted"))
        await asyncio.sleep(4 * STABILITY_SECONDS)
        root.mkdir()
        await asyncio.sleep(4 * STABILITY_SECONDS)
        unmounted.replace(root)
        await wait_until_async(lambda: set(pool.index.values()) == {("READY", "")})
        await pool.assert_unchanged()
        assert pool.history == history


@run_in_event_loop
async def test_polling_continues_after_the_working_directory_is_deleted(
    root, tmp_path, monkeypatch
):
    write_marked_model(root / "net", 1)
    (tmp_path / "release").mkdir()
    monkeypatch.chdir(tmp_path / "release")
    async with FakeDevicePool(root) as pool:
        (tmp_path / "release").rmdir()
        write_marked_model(root / "late", 2)
        await pool.wait_until_serving({"net/1": 1, "late/1": 2})


@run_in_event_loop
async def test_a_long_build_delays_no_other_model(root):
    async def block_slow_model(source):
        if source.name == "slow":
            await build_finished.wait()

    build_finished = asyncio.Event()
    write_marked_model(root / "fast", 1)
    async with FakeDevicePool(root) as pool:
        pool.on_model_read = block_slow_model
        write_marked_model(root / "slow", 2)
        await wait_until_async(lambda: pool.index.get("slow/1") == ("LOADING", ""))
        write_marked_model(root / "fast", 3)
        await pool.wait_until_serving({"fast/1": 3})
        build_finished.set()
        await pool.wait_until_serving({"fast/1": 3, "slow/1": 2})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("my models/net: cannot read 'my models/net/2/a.txt'", "cannot read 'net/2/a.txt'"),
        ("no space in /var/my cache/engines/ab", "no space in my cache/engines/ab"),
        ("failed at /opt/src/graph.cpp:12 (~/x/y.bin)", "failed at graph.cpp:12 (y.bin)"),
        ("cannot read caf\udce9.txt", "cannot read caf\\udce9.txt"),
        ("hf://owner/net is 1/2, see docs/models.md", "hf://owner/net is 1/2, see docs/models.md"),
    ],
)
def test_public_errors_contain_no_paths(text, reason):
    model = ModelSource("net", "my models/net")
    assert format_public_error(ModelError(text), model, Path("/var/my cache")) == reason


def test_the_repository_imports_no_model_library():
    code = "import sys, framelane_server.repository.repository; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"onnx", "huggingface_hub", "openvino", "cupy"}.isdisjoint(modules)
