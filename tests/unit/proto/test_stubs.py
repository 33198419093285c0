"""The committed stubs are the generator's output. Run as a script, this file regenerates them."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

PROTO_DIRECTORY = Path(__file__).resolve().parents[3] / "proto"


def generate_stubs(directory):
    command = [
        *(sys.executable, "-m", "grpc_tools.protoc", "-I", PROTO_DIRECTORY),
        *(f"--python_out={directory}", f"--grpc_python_out={directory}"),
        *(f"--mypy_out=quiet:{directory}", f"--mypy_grpc_out=quiet:{directory}"),
        *sorted(PROTO_DIRECTORY.glob("framelane_proto/*/*.proto")),
    ]
    # protoc looks for mypy-protobuf's plug-ins on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    subprocess.run(command, env={**os.environ, "PATH": path}, check=True)


def read_stubs(directory):
    paths = [*directory.rglob("*_pb2*.py"), *directory.rglob("*_pb2*.pyi")]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_committed_stubs_are_current(tmp_path):
    generate_stubs(tmp_path)
    generated, committed = read_stubs(tmp_path), read_stubs(PROTO_DIRECTORY)
    assert "framelane_proto/v1/vision_pb2.py" in generated
    stale_names = [
        name for name in generated | committed if generated.get(name) != committed.get(name)
    ]
    assert not stale_names, "run `make stubs`"


if __name__ == "__main__":
    generate_stubs(PROTO_DIRECTORY)
