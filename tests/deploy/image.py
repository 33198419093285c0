"""Builds the Dockerfile's images with Buildah, and runs them in bubblewrap, with no daemon."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.deploy.programs import ROOT, TOOLS, build_command
from tests.support.harness import wait_until

# A build uses the host's settings to reach the package index.
_CERTIFICATES = "/etc/ssl/certs"
_HOST_VARIABLES = ("PIP_CERT", "PIP_INDEX_URL", "https_proxy", "HTTPS_PROXY")
_BASE = "localhost/base"


class Image(NamedTuple):
    root: Path
    config: dict  # As `docker inspect` gives it.

    @property
    def env(self):
        return dict(pair.split("=", 1) for pair in self.config["Env"])


class ImageBuilder:
    """Stores its images in `directory`. Their base is made locally, so no registry is needed."""

    def __init__(self, directory):
        self._command = ["buildah", f"--root={directory}/root", f"--runroot={directory}/run"]
        self._command.append("--storage-driver=vfs")
        container = self._run_buildah("from", "scratch")
        _copy_path(TOOLS / "base", self._run_buildah("mount", container))
        host_env = {name: os.environ[name] for name in _HOST_VARIABLES if name in os.environ}
        env = host_env | {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"}
        self._run_buildah("config", *(f"--env={k}={v}" for k, v in env.items()), container)
        self._run_buildah("commit", "--rm", "--disable-compression", container, _BASE)

    def build_image(self, target, **arguments):
        options = [f"--build-arg={k}={v}" for k, v in (arguments | {"BASE": _BASE}).items()]
        options += [f"--volume={_CERTIFICATES}:{_CERTIFICATES}:ro", f"--target={target}"]
        options += ["--isolation=chroot", "--format=docker", "--pull-never", f"--tag={target}"]
        print(self._run_buildah("build", *options, ROOT))
        root = Path(self._run_buildah("mount", self._run_buildah("from", f"localhost/{target}")))
        description = json.loads(self._run_buildah("inspect", "--type=image", target))
        sizes = subprocess.check_output(["du", "-sm", root / "opt/framelane"], text=True)
        print(f"The {target} image adds {sizes.split()[0]} MiB to its base")
        return Image(root, description["Docker"]["config"])

    def _run_buildah(self, *arguments):
        return subprocess.check_output([*self._command, *arguments], text=True).strip()


def _copy_path(source, destination):
    subprocess.run(["cp", "--archive", "--no-target-directory", source, destination], check=True)


def _build_sandbox_command(bind_flag, root, *arguments):
    mounts = bind_flag, root, "/", "--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"
    return build_command(
        "bwrap", "--unshare-pid", "--as-pid-1", "--chdir", "/", *mounts, *arguments
    )


class Container:
    """Runs as PID 1 under the image's user, with a read-only root and its own network namespace.

    `mounts` maps each path in the container to (host directory, whether it is read-only).
    """

    def __init__(self, image, directory, arguments, env, mounts):
        self._env, self._log_path = image.env | env, directory / "log"
        user, group = image.config["User"].split(":")
        self._setpriv_command = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        options = ["--unshare-net"]
        for path, (source, read_only) in mounts.items():
            (image.root / path[1:]).mkdir(parents=True, exist_ok=True)
            options += ["--ro-bind" if read_only else "--bind", source, path]
        command = (
            *self._setpriv_command,
            *image.config["Entrypoint"],
            *(arguments or image.config["Cmd"]),
        )
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                _build_sandbox_command("--ro-bind", image.root, *options, *command),
                env=self._env,
                stdout=log,
                stderr=log,
            )
        (self._init_process,) = wait_until(psutil.Process(self.process.pid).children)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init_process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log_path.read_text()

    def execute_command(self, *command):
        assert self.process.poll() is None, self.log
        nsenter = (
            "nsenter",
            f"--target={self._init_process.pid}",
            "--mount",
            "--net",
            "--pid",
            "--root",
        )
        return subprocess.run(
            [*nsenter, "--wd", *self._setpriv_command, *command],
            env=self._env,
            capture_output=True,
            text=True,
        )

    def probe_endpoint(self, port, path):
        """Return whether a probe passes. 127.0.0.2 represents the pod's non-default address."""
        script = f"import urllib.request as r; r.urlopen('http://127.0.0.2:{port}{path}')"
        return self.execute_command("python", "-c", script).returncode == 0

    def terminate(self):
        self._init_process.send_signal(signal.SIGTERM)
