"""The default limits follow the container's or the machine's memory."""

import os
import re
from dataclasses import replace

import pytest

from framelane_server.commands.serve import _config, create_parser
from framelane_server.common import hardware, memory_limits
from framelane_server.common.config import MIB, Config
from tests.unit.common.test_hardware import write_file_tree

PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V1_CGROUP = "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n"


@pytest.fixture
def derive_config(monkeypatch, tiny):
    """Parses `framelane serve` flags for a host with 16 cores."""
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: 16)

    def parse_flags(memory_gib, flags="", device="cuda"):
        arguments = create_parser().parse_args([str(tiny), "--device", device, *flags.split()])
        del arguments.models
        return _config(vars(arguments), int(1024 * memory_gib))[0]

    return parse_flags


@pytest.mark.parametrize(
    ("cgroup", "files", "expected_bytes"),
    [
        ("0::/\n", {"memory.max": "1000\n"}, 1000),
        ("0::/\n", {"memory.max": "max\n"}, PHYSICAL_BYTES),
        ("0::/a/b:c\n", {"a/memory.max": "1000\n", "a/b:c/memory.max": "max\n"}, 1000),
        ("0::/a/b\n", {"a/memory.max": "1000\n", "a/b/memory.max": "500\n"}, 500),
        (V1_CGROUP, {"memory/memory.limit_in_bytes": "1000\n"}, 1000),
        (V1_CGROUP, {"memory/docker/abc/memory.limit_in_bytes": "1000\n"}, 1000),
        (V1_CGROUP, {"memory/memory.limit_in_bytes": f"{2**63 - 4096}\n"}, PHYSICAL_BYTES),
        (V1_CGROUP, {}, PHYSICAL_BYTES),
    ],
)
def test_memory_is_the_lowest_cgroup_limit(tmp_path, cgroup, files, expected_bytes):
    write_file_tree(tmp_path, {"proc/self/cgroup": cgroup})
    write_file_tree(tmp_path / "sys/fs/cgroup", files)
    assert hardware.get_memory_bytes(tmp_path) == expected_bytes


@pytest.mark.parametrize(("flags", "count"), [("", 9), ("--http-port 8000", 8)])
def test_a_128_gib_gpu_host_has_the_full_limits_and_window(derive_config, flags, count):
    config = derive_config(122, flags)  # The kernel reserves some of the installed memory.
    assert (config.frontends, config.receive_window_kib, config.ring_mib) == (
        count,
        512,
        64 * count,
    )
    assert (config.max_request_mib, config.max_queued_mib) == (1024, 1024)
    assert config.max_pixels == 200_000_000


@pytest.mark.parametrize("flags", ["", "--http-port 8000", "--max-queued-mib 200"])
@pytest.mark.parametrize("device", ["cpu", "cuda", "cuda:0,1"])
@pytest.mark.parametrize("memory_gib", [15, 23.5, 31, 62, 250, 2000])
def test_the_worst_case_fits(derive_config, memory_gib, device, flags):
    config = derive_config(memory_gib, flags, device)
    assert memory_limits.estimate_worst_case_mib(config) <= 1024 * memory_gib
    assert 1024 <= config.max_pending_calls <= Config().max_pending_calls
    assert config.receive_window_kib == 512


def test_the_worst_case_follows_the_documented_formula():
    config = Config(frontends=8, device_memory_mib=5376)
    frontend_mib = 600 + 4 * 1024 + 3 * 1024 + 3814 + 28_672 * 528 // 1024
    assert memory_limits.estimate_worst_case_mib(config) == 8 * frontend_mib + 512 + 5376
    with_rest_mib = memory_limits.estimate_worst_case_mib(replace(config, http_port=0))
    assert with_rest_mib == 8 * (frontend_mib + 1400 + 1152) + 512 + 5376


def test_a_small_gpu_host_has_fewer_front_ends_that_accept_50_megapixels(derive_config):
    config = derive_config(15.5)
    assert (config.frontends, config.max_pixels) == (3, 60_000_000)
    assert derive_config(15.5, "--frontends 8").frontends == 8


@pytest.mark.parametrize(
    ("memory_gib", "device", "expected"),
    [
        (62, "cuda", (11, 256, 704)),
        (122, "cuda", (9, 1024, 576)),
        (500, "cuda", (16, 1024, 1024)),
        (500, "cuda:0,1", (32, 1024, 2048)),
    ],
)
def test_front_ends_past_eight_lower_no_limit(
    derive_config, monkeypatch, memory_gib, device, expected
):
    assert derive_config(memory_gib, "--frontends 8", device).max_request_mib == expected[1]
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: 48)
    config = derive_config(memory_gib, device=device)
    assert (config.frontends, config.max_request_mib, config.ring_mib) == expected
    assert memory_limits.estimate_worst_case_mib(config) <= 1024 * memory_gib


@pytest.mark.parametrize(("memory_gib", "frontend_count"), [(12, 2), (24, 5), (500, 12)])
def test_a_front_end_s_memory_fixes_its_limits(derive_config, memory_gib, frontend_count):
    config = derive_config(memory_gib, "--frontend-memory-mib 3400")
    assert (config.frontends, config.max_request_mib) == (frontend_count, 128)
    assert memory_limits.estimate_worst_case_mib(config) <= frontend_count * 3400 + 5376


def test_an_explicit_request_limit_raises_the_default_queue_limit(derive_config):
    config = derive_config(8, "--max-request-mib 500", "cpu")
    assert (config.max_request_mib, config.max_queued_mib) == (500, 500)
    assert memory_limits.estimate_worst_case_mib(config) <= 8192


def test_explicit_limits_override_the_defaults_with_a_warning(derive_config, monkeypatch, caplog):
    monkeypatch.setenv("FRAMELANE_MAX_PIXELS", "200000000")
    flags = "--max-request-mib 2000 --max-queued-mib 3000 --ring-mib 700 --max-pending-calls 9000"
    config = derive_config(4, flags, "cpu")
    assert (config.max_request_mib, config.max_queued_mib, config.ring_mib) == (2000, 3000, 700)
    assert (config.max_pixels, config.max_pending_calls) == (200_000_000, 9000)
    memory_limits.log_limits(config, 4096)
    assert "The worst case exceeds the memory by" in caplog.text


def test_the_server_logs_its_limits(server):
    pattern = r"Limits for (\d+) MiB of memory, with a worst case of (\d+) MiB: .*--max-pixels \d+"
    memory_mib, worst_case_mib = map(int, re.search(pattern, server.log).groups())
    assert worst_case_mib <= memory_mib == hardware.get_memory_bytes() // MIB
