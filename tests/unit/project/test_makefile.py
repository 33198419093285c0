"""The extra and interpreter that `make serve` selects. tests/install tests real installations."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


@pytest.fixture
def clone(tmp_path):
    """The repository without .venv."""
    for path in ROOT.iterdir():
        if path.name != ".venv":
            (tmp_path / path.name).symlink_to(path)
    return tmp_path


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def write_interpreter(path, version):
    """Write a wrapper of this interpreter that reports `version`, and `path` as its executable."""
    prelude = (
        f"import ensurepip, sys; sys.version_info = ({version.replace('.', ', ')}); "
        f"sys.executable = '{path}'"
    )
    write_script(path, f'code=$2; shift 2; exec {sys.executable} -S -c "{prelude}\n$code" "$@"')


def dry_run_make(clone, *arguments, cuda_version="", machine="x86_64"):
    banner = cuda_version and f"| Driver Version: 1.2   CUDA Version: {cuda_version}  |"
    write_script(clone / "bin/nvidia-smi", f"echo '{banner}'")
    write_script(clone / "bin/uname", f'[ "$1" = -s ] && echo Linux || echo {machine}')
    environment = {"PATH": f"{clone}/bin:{os.environ['PATH']}"}
    return subprocess.run(
        ["make", "-n", *arguments], cwd=clone, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("cuda_version", "machine", "expected_extra"),
    [
        ("", "x86_64", "server"),
        ("11.8", "x86_64", "server"),
        ("12.0", "x86_64", "server"),
        ("12.2", "x86_64", "gpu"),
        ("12.8", "aarch64", "server"),
        ("13.0", "x86_64", "gpu-cu13"),
        ("13.0", "aarch64", "gpu-cu13"),
    ],
)
def test_the_extra_depends_on_the_driver_and_the_architecture(
    clone, cuda_version, machine, expected_extra
):
    commands = dry_run_make(clone, "serve", cuda_version=cuda_version, machine=machine).stdout
    assert re.findall(r"--editable '\.\[(.*)\]'", commands) == [expected_extra]
    assert ("3.15" in commands) == (expected_extra == "server")


def test_the_cuda_12_extra_is_rejected_on_aarch64(clone):
    result = dry_run_make(clone, "serve", "EXTRA=gpu", machine="aarch64")
    assert result.returncode == 2
    assert "no CUDA 12 build for Linux-aarch64" in result.stderr


@pytest.mark.parametrize(
    ("version", "arguments", "is_recreated"),
    [
        ("3.12", ["serve", "EXTRA=rtx"], False),
        ("3.15", ["serve"], False),
        ("3.15", ["install-export"], False),
        ("3.15", ["serve", "EXTRA=rtx"], True),
        ("3.15", ["test"], True),
        ("3.12", ["serve", "PYTHON=python3.13"], True),
        ("3.13", ["serve", "PYTHON=python3.13"], False),
    ],
)
def test_the_venv_is_recreated_only_for_another_python(clone, version, arguments, is_recreated):
    write_interpreter(clone / ".venv/bin/python", version)
    write_interpreter(clone / "bin/python3.13", "3.13")
    (clone / ".venv/.created").touch()
    result = dry_run_make(clone, *arguments)
    assert result.returncode == 0, result.stderr
    assert ("venv --clear .venv\n" in result.stdout) == is_recreated


@pytest.mark.parametrize(
    ("arguments", "expected_path"),
    [
        (["3.14 3.13 3.12 3.15"], "system/python3.12"),
        (["3.14 3.15"], "system/python3"),
        (["3.14 3.12 3.15", "python3"], "system/python3"),
        (["3.14 3.12", "python3"], None),
        (["3.14 3.13"], None),
    ],
)
def test_find_python_skips_shims_that_do_not_run(tmp_path, arguments, expected_path):
    for version in ("3.12", "3.14"):
        write_script(tmp_path / f"shims/python{version}", "echo not found >&2; exit 127")
    write_interpreter(tmp_path / "system/python3.12", "3.12")
    write_interpreter(tmp_path / "system/python3", "3.15")
    result = subprocess.run(
        [ROOT / "scripts/find-python", *arguments],
        env={"PATH": f"{tmp_path}/shims:{tmp_path}/system"},
        capture_output=True,
        text=True,
    )
    if expected_path:
        assert (result.stdout, result.stderr) == (f"{tmp_path / expected_path}\n", "")
    else:
        assert result.returncode == 1
        assert f"needs one of Python {arguments[0]}" in result.stderr
