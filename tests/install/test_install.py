"""Real installations from the package index, following the README."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import urllib.request
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from framelane import Client
from tests.support.harness import Server, wait_until

pytestmark = [
    pytest.mark.skipif("INTERPRETERS" not in os.environ, reason="see make test-install"),
    pytest.mark.timeout(1800),
]

ROOT = Path(__file__).parents[2]
IMPORT_ALL_MODULES = """
import importlib, pathlib, sys
for path in pathlib.Path().glob("*/framelane*/**/*.py"):
    if path.stem != "__main__" and "\\nimport torch" not in path.read_text():
        importlib.import_module(".".join(path.with_suffix("").parts[1:]).removesuffix(".__init__"))
assert "framelane_server.backends.tensorrt.builder" in sys.modules
"""


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch):
    for name in ("PYTHONPATH", "MAKEFLAGS", "ARGS", "EXTRA", "PYTHON"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A copy of the repository with nothing installed, as the working directory."""
    ignore = shutil.ignore_patterns(".venv", ".git", ".*_cache", "__pycache__")
    directory = shutil.copytree(ROOT, tmp_path / "clone", ignore=ignore)
    monkeypatch.chdir(directory)
    yield
    shutil.rmtree(directory)


@pytest.fixture
def image_path(tmp_path):
    Image.radial_gradient("L").convert("RGB").save(tmp_path / "image.png")
    return tmp_path / "image.png"


def get_interpreter(version):
    return Path(os.environ["INTERPRETERS"], f"{version}.path").read_text().strip()


def run_command(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


def list_packages(environment):
    packages = json.loads(run_command(f"{environment}/bin/pip", "list", "--format=json"))
    return {package["name"].lower().replace("_", "-") for package in packages}


@contextlib.contextmanager
def start_server(shell_command, *arguments):
    """`shell_command` replaces `python -m framelane serve`, and gets the arguments as `$@`."""
    server = Server(*arguments, wrapper=["sh", "-c", f"shift 4; exec {shell_command}", "sh"])
    with contextlib.ExitStack() as stack:
        stack.push(server)
        wait_until(lambda: "Ready" in server.log or server.process.poll() is not None, 1500)
        server.wait_for_log("Ready")
        yield server


def start_make_serve(variables, *arguments):
    return start_server(f'make serve {shlex.join(variables)} ARGS="$*"', *arguments)


def assert_client_agrees(environment, server, reference_server, image_path):
    """Check that `server`, called by the client in `environment`, matches `reference_server`."""
    code = """if True:
        import framelane, json, sys
        with framelane.Client(sys.argv[1]) as client:
            print(json.dumps(client.infer([sys.argv[2]], logits=True)[0].logits.tolist()))
    """
    actual = run_command(f"{environment}/bin/python", "-c", code, server.address, image_path)
    with Client(reference_server.address) as client:
        (expected,) = client.infer([image_path], logits=True)
    assert json.loads(actual) == pytest.approx(expected.logits.tolist(), abs=1e-3)
    output = run_command(
        f"{environment}/bin/framelane", "infer", image_path, "--server", server.address
    )
    assert expected.classes[0].label in output


def assert_serves_page(server):
    for path in Path("server/framelane_server/api/http/static").iterdir():
        url_path = "" if path.name == "index.html" else f"static/{path.name}"
        with urllib.request.urlopen(f"http://{server.rest_address}/{url_path}") as response:
            assert response.read() == path.read_bytes()


def write_tensorrt_wheel(directory):
    """Write an empty tensorrt-cu12 wheel. The real one downloads gigabytes from NVIDIA's index."""
    name = "tensorrt_cu12-11.999"
    files = {
        "tensorrt/__init__.py": "",
        f"{name}.dist-info/METADATA": "Metadata-Version: 2.1\nName: tensorrt-cu12\nVersion: 11.999",
        f"{name}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    record = f"{name}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in (*files, record))
    with zipfile.ZipFile(directory / f"{name}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.mark.usefixtures("clone")
def test_python_3_12_switches_extras_serves_and_imports_every_module(
    server, tiny, image_path, tmp_path, monkeypatch
):
    python = f"PYTHON={get_interpreter('3.12')}"
    write_tensorrt_wheel(tmp_path)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path), prepend=" ")
    run_command("make", "serve", python, "EXTRA=gpu", "ARGS=--help")
    assert {"cupy-cuda12x", "tensorrt-cu12"} <= list_packages(".venv")
    run_command(".venv/bin/python", "-c", "import cupy")

    with start_make_serve(["EXTRA=rtx"], tiny) as installed_server:
        assert_client_agrees(".venv", installed_server, server, image_path)
    assert not [name for name in list_packages(".venv") if "cu12" in name or "cuda12" in name]
    assert not Path(".venv/.extra-gpu").exists()
    code = """if True:
        import sys
        from framelane_server.backends.tensorrt import library
        print(sys.version_info[:2], library.IS_RTX)
    """
    assert run_command(".venv/bin/python", "-c", code) == "(3, 12) True\n"

    run_command(
        ".venv/bin/pip", "install", "-c", "constraints.txt", "-e", ".[parquet,plot,tracing]"
    )
    run_command(".venv/bin/python", "-W", "error", "-c", IMPORT_ALL_MODULES)


@pytest.mark.usefixtures("clone")
def test_python_3_15_installs_and_serves_with_and_without_constraints(
    server, tiny, image_path, tmp_path, monkeypatch
):
    run_command(get_interpreter("3.15"), "-m", "venv", ".venv")
    run_command(".venv/bin/pip", "install", ".")
    assert_client_agrees(".venv", server, server, image_path)

    run_command("git", "init", "--quiet")
    run_command("git", "add", "--all")
    run_command("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--message=Test")
    run_command(".venv/bin/pip", "uninstall", "--yes", "framelane")
    run_command(".venv/bin/pip", "install", f"framelane[server] @ git+{Path.cwd().as_uri()}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setenv(name, "1500000000")
    code = """if True:
        from framelane_server.loaders.huggingface.hub import HubCheckpointStore
        print(HubCheckpointStore("microsoft/resnet-50", None).fetch_file("config.json").read_text())
    """
    assert json.loads(run_command(".venv/bin/python", "-c", code))["model_type"] == "resnet"
    arguments = tiny, "--cache-dir", tmp_path / "cache", "--http-port", 0
    with start_server('.venv/bin/framelane serve "$@"', *arguments) as installed_server:
        assert_client_agrees(".venv", installed_server, server, image_path)
        assert_serves_page(installed_server)

    run_command(".venv/bin/pip", "wheel", "--no-deps", "--wheel-dir=dist", ".")
    wheel = next(Path("dist").glob("*.whl"))
    run_command(".venv/bin/pip", "install", "--force-reinstall", "--no-deps", wheel)
    with start_server('.venv/bin/framelane serve "$@"', *arguments) as installed_server:
        assert_serves_page(installed_server)

    with start_make_serve(["EXTRA=server"], *arguments) as installed_server:
        assert_client_agrees(".venv", installed_server, server, image_path)
    assert run_command(".venv/bin/python", "--version").startswith("Python 3.15.")
    assert not Path(".venv/export").exists()


def test_make_serve_installs_pytorch_separately_when_a_model_needs_it(
    image_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)  # `make test-export` reuses this installation of PyTorch.
    packages_before = list_packages(".venv")
    if "torch" in packages_before:
        pytest.skip("the export extra is installed in .venv")
    arguments = "hf://timm/resnet18.a1_in1k", "--cache-dir", tmp_path / "cache"
    with start_make_serve(["EXTRA=server"], *arguments) as server, Client(server.address) as client:
        (result,) = client.infer([image_path], logits=True)
        assert result.logits.shape == (1000,)
        assert "tracing the graph" in server.log
    assert "torch" in list_packages(".venv/export")
    assert list_packages(".venv") == packages_before
