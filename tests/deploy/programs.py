"""The programs that `make test-deploy` installs, and the files that they check."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

TOOLS = Path(os.environ.get("DEPLOY_TOOLS", ""))
NEEDS_TOOLS = pytest.mark.skipif("DEPLOY_TOOLS" not in os.environ, reason="see make test-deploy")

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "framelane"
VALUES = Path(__file__).with_name("values")


def build_command(name, *arguments):
    return [str(TOOLS / "programs" / "bin" / name), *map(str, arguments)]


def run_program(name, *arguments, stdin_text=None, expect_failure=False):
    """Return the program's output. A separate HOME hides the user's cluster configuration."""
    env = {"HOME": str(TOOLS / "home")}
    result = subprocess.run(
        build_command(name, *arguments), input=stdin_text, capture_output=True, text=True, env=env
    )
    assert bool(result.returncode) == expect_failure, result.stdout + result.stderr
    return result.stderr if expect_failure else result.stdout


@contextlib.contextmanager
def run_in_background(directory, name, *arguments):
    """Yield a function that asserts that the program is still running."""
    log = directory / f"{name}.log"
    with (
        log.open("w") as file,
        subprocess.Popen(
            build_command(name, *arguments), stdout=file, stderr=file, env={}
        ) as process,
    ):

        def assert_running():
            assert process.poll() is None, log.read_text()

        try:
            yield assert_running
        finally:
            process.kill()


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def get_values_flags(variant):
    return () if variant == "default" else ("--values", VALUES / f"{variant}.yaml")


def render_chart(variant, *arguments):
    """Return the objects of a release named `vision`, in the namespace `shop`."""
    text = run_program(
        "helm", "template", "vision", CHART, "-n", "shop", *get_values_flags(variant), *arguments
    )
    return [item for item in yaml.safe_load_all(text) if item]


def get_only_object(kind, objects):
    (match,) = (item for item in objects if item["kind"] == kind)
    return match


def render_pod_spec(variant, *arguments):
    deployment = get_only_object("Deployment", render_chart(variant, *arguments))
    return deployment["spec"]["template"]["spec"]


def load_serving_runtime():
    return yaml.safe_load((DEPLOY / "kserve" / "serving-runtime.yaml").read_text())["spec"]


def load_compose_services(*files):
    """Return the services, as parsed by Compose."""
    arguments = [f"--file={DEPLOY / 'compose' / name}" for name in ("compose.yaml", *files)]
    return yaml.safe_load(run_program("docker-compose", *arguments, "config"))["services"]
