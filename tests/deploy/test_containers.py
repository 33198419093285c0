"""The Dockerfile's image runs with the settings of the chart, Compose and KServe."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from PIL import Image

from tests.deploy import programs
from tests.deploy.image import Container, ImageBuilder
from tests.support.harness import wait_until

trustme = pytest.importorskip("trustme")
pytestmark = [programs.NEEDS_TOOLS, pytest.mark.timeout(1200)]

USER_ID = 10001


@pytest.fixture(scope="module")
def builder():
    with tempfile.TemporaryDirectory() as directory:
        yield ImageBuilder(directory)


@pytest.fixture(scope="module")
def image(builder):
    return builder.build_image("cpu")


@pytest.fixture
def create_volume(tmp_path):
    """Creates a directory owned by the container's user. The one for /tmp has a test image."""

    def create_directory(name):
        directory = tmp_path / name
        directory.mkdir(exist_ok=True)
        os.chown(directory, USER_ID, USER_ID)
        if name.endswith("tmp"):
            Image.new("RGB", (64, 48), "teal").save(directory / "image.jpg")
        return directory

    return create_directory


def copy_model(model, destination):
    """Copy without the permission bits, so that any user can read the files."""
    return shutil.copytree(model, destination, copy_function=shutil.copyfile)


def create_mounts(container, create_volume):
    return {
        mount["mountPath"]: (create_volume(mount["name"]), mount.get("readOnly", False))
        for mount in container["volumeMounts"]
    }


def is_probe_passing(instance, container, probe):
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
    request = container[probe]["httpGet"]
    return instance.probe_endpoint(ports.get(request["port"], request["port"]), request["path"])


def classify_image(instance, port, *options):
    command = "framelane", "infer", "/tmp/image.jpg", f"--server=127.0.0.2:{port}", *options
    return instance.execute_command(*command)


def test_the_chart_s_pod_serves_its_volume_and_drains(image, tiny, create_volume, tmp_path):
    spec = programs.render_pod_spec("cpu")
    (container,) = spec["containers"]
    assert image.config["User"] == "{runAsUser}:{runAsGroup}".format(**spec["securityContext"])
    copy_model(tiny, create_volume("models") / "tiny")
    with Container(
        image, tmp_path, container["args"], {}, create_mounts(container, create_volume)
    ) as instance:
        wait_until(lambda: is_probe_passing(instance, container, "startupProbe"), 180)
        assert is_probe_passing(instance, container, "readinessProbe")
        assert is_probe_passing(instance, container, "livenessProbe")
        assert "Read-only file system" in instance.execute_command("touch", "/var/tmp/x").stderr

        instance.terminate()
        wait_until(lambda: not is_probe_passing(instance, container, "readinessProbe"))
        assert is_probe_passing(instance, container, "livenessProbe")
        assert classify_image(instance, 8001).returncode == 0
        assert instance.process.wait(spec["terminationGracePeriodSeconds"]) == 0
    assert {json.loads(line)["level"] for line in instance.log.splitlines()} == {"info"}


def test_the_chart_s_secrets_protect_the_api_but_not_the_probes(
    image, tiny, create_volume, tmp_path
):
    (container,) = programs.render_pod_spec("secure")["containers"]
    copy_model(tiny, create_volume("models") / "tiny")
    authority = trustme.CA()
    identity = authority.issue_cert("127.0.0.2")
    identity.cert_chain_pems[0].write_to_path(create_volume("tls") / "tls.crt")
    identity.private_key_pem.write_to_path(create_volume("tls") / "tls.key")
    authority.cert_pem.write_to_path(create_volume("client-ca") / "ca.crt")
    (create_volume("tokens") / "tokens").write_text("a-token-for-this-test\n")
    env = {item["name"]: item.get("value", "from-a-secret") for item in container["env"]}
    tls = ["--ca-cert=/secrets/client-ca/ca.crt"]
    tls += ["--client-cert=/secrets/tls/tls.crt", "--client-key=/secrets/tls/tls.key"]
    with Container(
        image, tmp_path, container["args"], env, create_mounts(container, create_volume)
    ) as instance:
        wait_until(lambda: is_probe_passing(instance, container, "startupProbe"), 180)
        result = classify_image(instance, 8001, *tls, "--token-file=/secrets/tokens/tokens")
        assert result.returncode == 0, result.stderr
        assert "token" in classify_image(instance, 8001, *tls).stderr
    assert "UNAUTHENTICATED" in instance.log
    assert not re.search("a-token-for-this-test|from-a-secret", instance.log)


def test_the_serving_runtime_serves_a_model_under_its_service_s_name(
    image, tiny, create_volume, tmp_path
):
    (container,) = programs.load_serving_runtime()["containers"]
    env = {item["name"]: item["value"].replace("{{.Name}}", "shoes") for item in container["env"]}
    arguments = [arg.replace("$(MODEL)", env["MODEL"]) for arg in container["args"]]
    model = copy_model(tiny, tmp_path / "stored")
    mounts = create_mounts(container, create_volume) | {"/mnt/models": (model, True)}
    with Container(image, tmp_path, arguments, env, mounts) as instance:
        wait_until(lambda: is_probe_passing(instance, container, "readinessProbe"), 180)
        for path in ("/v2/models/shoes/ready", "/v1/models", "/", "/static/page.js"):
            assert instance.probe_endpoint(8080, path)
        assert classify_image(instance, 9000, "--model=shoes").returncode == 0


def test_compose_s_service_becomes_healthy(image, tiny, create_volume, tmp_path):
    service = programs.load_compose_services()["framelane"]
    # A new named volume starts as a copy of the image's directory, with its owner.
    (cache,) = (mount["target"] for mount in service["volumes"])
    mounts = {
        cache: (image.root / cache[1:], False),
        service["tmpfs"][0]: (create_volume("tmp"), False),
        "/model": (copy_model(tiny, tmp_path / "model"), True),
    }
    with Container(image, tmp_path, [*service["command"][:-1], "/model"], {}, mounts) as instance:
        _, *health_check = image.config["Healthcheck"]["Test"]
        wait_until(lambda: instance.execute_command(*health_check).returncode == 0, 180)
        assert classify_image(instance, service["ports"][0]["target"]).returncode == 0
        assert instance.execute_command("touch", f"{cache}/engine").returncode == 0


@pytest.mark.parametrize(("files", "target"), [((), "cpu"), (("gpu.yaml",), "gpu")])
def test_compose_mounts_files_that_exist_and_publishes_on_loopback(files, target):
    services = programs.load_compose_services(*files)
    assert services["framelane"]["build"]["target"] == target
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(m["source"]).is_file() for m in service["volumes"] if m["type"] == "bind")


@pytest.mark.skipif(any(Path("/dev").glob("nvidia*")), reason="this machine has a GPU")
def test_the_gpu_image_exits_with_an_error_without_a_gpu(builder, tiny, create_volume, tmp_path):
    image = builder.build_image("gpu", GPU_EXTRA="rtx")
    model = copy_model(tiny, tmp_path / "model")
    mounts = {f"/{name}": (create_volume(name), False) for name in ("cache", "tmp")}
    mounts["/model"] = model, True
    with Container(image, tmp_path, ["serve", "/model"], {}, mounts) as instance:
        assert instance.process.wait(120) == 1
    assert "driver" in instance.log
    assert "Traceback" not in instance.log
