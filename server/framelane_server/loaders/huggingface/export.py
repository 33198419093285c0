"""Exports Transformers and timm checkpoints to ONNX in a subprocess, and caches them by content.

PyTorch pins its own CUDA packages, which conflict with those of the `gpu` extra. It can therefore
be installed in a separate virtual environment, `export`, inside the server's.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import onnx

from framelane_server.common.cache import FileCache
from framelane_server.common.errors import ModelError, StartupError
from framelane_server.common.subprocesses import build_module_command, start_subprocess
from framelane_server.loaders.huggingface.families import Family
from framelane_server.loaders.huggingface.store import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    CheckpointStore,
    read_json,
)
from framelane_server.loaders.slow_loads import begin_slow_step

log = logging.getLogger(__name__)

Library = Literal["transformers", "timm"]

LABELS_PROPERTY = "framelane.labels"
# Increment this when the exporter's graphs change. The libraries' versions cannot be part of the
# key, because a cached export loads without them.
_CACHE_FORMAT_VERSION = 1
_EXPORTED_FILES = CONFIG_FILE, WEIGHTS_FILE
_MIN_FILE_AGE_SECONDS = 3  # The coarsest file system timestamps have a resolution of 2 s.
PROGRESS_PREFIX = "framelane progress: "  # Marks the lines of standard error that are logged.
_EXPORTER_MODULE = "framelane_server.loaders.huggingface.exporter"
_SETUP_VARIABLE = "FRAMELANE_EXPORT_SETUP"
_SETUP_TIMEOUT_SECONDS = 7200.0  # It downloads about 3 GB.
_EXPORT_TIMEOUT_SECONDS = 1800.0
_HEARTBEAT_SECONDS = 30.0
# Runs $1, and kills its process group when standard input closes, which it does if the server
# exits. PR_SET_PDEATHSIG would not reach descendants such as pip.
_SETUP_WRAPPER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec sh -c "$1" < /dev/null'


@dataclass(frozen=True)
class OnnxExport:
    """One checkpoint's FP32 graph for inputs of `sample_shape`, or its text tower if that is ()."""

    model_name: str
    store: CheckpointStore
    library: Library
    family: Family
    sample_shape: Sequence[int]
    cache_dir: Path

    def load_cached_graph(self) -> onnx.ModelProto | None:
        """Returns the cached export, if any, without downloading anything."""
        if not self.store.has_local_file(WEIGHTS_FILE):
            return None
        content = FileCache(self.cache_dir / "exports").map_entry(self._key)
        # The type stubs require bytes, but protobuf accepts any buffer.
        return None if content is None else onnx.ModelProto.FromString(cast(bytes, content))

    def run(self) -> onnx.ModelProto:
        config = read_json(self.store, CONFIG_FILE)
        if "auto_map" in config:
            raise config.create_error(
                "auto_map", "requires the repository's own code, which is never run"
            )
        if "quantization_config" in config:
            raise config.create_error(
                "quantization_config", "marks weights that cannot be exported"
            )
        cache, key = FileCache(self.cache_dir / "exports"), self._key
        begin_slow_step()
        with cache.lock_entry(key):  # Every device process loads the model concurrently.
            content = cache.read_entry(key)
            if content is None:
                content = self._run_exporter()
                cache.write_entry(key, content)
        return onnx.load_model_from_string(content)

    @functools.cached_property
    def _key(self) -> str:
        return json.dumps(
            [_CACHE_FORMAT_VERSION, self.sample_shape, *map(self._compute_digest, _EXPORTED_FILES)]
        )

    def _compute_digest(self, filename: str) -> str:
        """Caches the digest until the file changes: hashing weights would slow every start."""
        digests, path = FileCache(self.cache_dir / "digests"), self.store.fetch_file(filename)
        status = path.stat()
        times = status.st_mtime_ns, status.st_ctime_ns
        file_key = json.dumps([str(path.resolve()), status.st_ino, status.st_size, *times])
        if cached := digests.read_entry(file_key):
            return cached.decode()
        is_stable = time.time() - status.st_ctime > _MIN_FILE_AGE_SECONDS
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_stable:  # Otherwise a later write could leave the timestamps unchanged.
            with contextlib.suppress(StartupError):  # A read-only cache still serves its exports.
                digests.write_entry(file_key, digest.encode())
        return digest

    def _run_exporter(self) -> bytes:
        with tempfile.TemporaryDirectory() as directory:
            # The libraries see only these files, so they cannot fall back on a pickle or on code.
            for filename in _EXPORTED_FILES:
                Path(directory, filename).symlink_to(self.store.fetch_file(filename).absolute())
            arguments = self.family.auto_class, directory, *self.sample_shape
            return run_exporter(self.model_name, self.library, arguments)


def read_exported_labels(graph: onnx.ModelProto) -> tuple[str, ...]:
    """Returns the labels that the model's library supplied during the export, if any."""
    properties = {entry.key: entry.value for entry in graph.metadata_props}
    return tuple(json.loads(properties.get(LABELS_PROPERTY, "[]")))


def run_exporter(model_name: str, library: str, arguments: Sequence[object]) -> bytes:
    """Returns the serialised graph. `arguments` are those after the exporter's LIBRARY."""
    python, environment = sys.executable, dict(os.environ)
    if not _is_installed(library):
        environment.pop("PYTHONPATH", None)  # It would shadow the other environment's packages.
        python = _prepare_environment(model_name, library, environment)
    log.info("Exporting %s to ONNX with %s", model_name, library)
    command = build_module_command(_EXPORTER_MODULE, library, *arguments, python=python)
    return _run_command(
        model_name, "the export to ONNX", command, environment, _EXPORT_TIMEOUT_SECONDS
    )


def _is_installed(library: str) -> bool:
    return all(map(importlib.util.find_spec, ("torch", library)))


def _prepare_environment(model_name: str, library: str, environment: Mapping[str, str]) -> str:
    """Runs the setup command, if there is one, and returns the export environment's interpreter."""
    directory = Path(sys.prefix, "export")
    if command := environment.get(_SETUP_VARIABLE):
        log.info("%s needs PyTorch: setting up %s with `%s`", model_name, directory, command)
        _run_command(
            model_name,
            f"`{command}`",
            ["sh", "-c", _SETUP_WRAPPER, "sh", command],
            environment,
            _SETUP_TIMEOUT_SECONDS,
            stdin=subprocess.PIPE,
            reason_line_count=3,  # make's own error follows pip's.
        )
    python = directory / "bin" / "python"
    if not python.exists():
        raise ModelError(
            f"exporting this model to ONNX needs PyTorch and {library}: use `make serve`, or "
            "install framelane's export extra in its own environment, with "
            f"{shlex.join([sys.executable, '-m', 'venv', str(directory)])} && "
            f"{shlex.quote(str(python))} -m pip install '.[export]'"
        )
    return str(python)


def _run_command(
    model_name: str,
    description: str,
    command: Sequence[str],
    environment: Mapping[str, str],
    timeout_seconds: float,
    *,
    stdin: int = subprocess.DEVNULL,
    reason_line_count: int = 1,
) -> bytes:
    """Returns the command's standard output, and logs its progress.

    If it fails, the error quotes the last `reason_line_count` lines of its standard error.
    """
    start_time = time.monotonic()
    last_lines: deque[str] = deque(maxlen=reason_line_count)

    def log_progress(message: str) -> None:
        log.info("%s: %s (%.0f s elapsed)", model_name, message, time.monotonic() - start_time)

    def read_stderr(lines: Iterable[bytes]) -> None:
        for line in (raw_line.decode(errors="replace").strip() for raw_line in lines):
            if line.startswith(PROGRESS_PREFIX):
                log_progress(line.removeprefix(PROGRESS_PREFIX))
            elif line:
                log.debug("%s: %s", model_name, line)
                last_lines.append(line)

    with (
        tempfile.TemporaryFile() as stdout,
        start_subprocess(
            command,
            environment,
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.PIPE,
            start_new_session=True,  # A timeout must kill its descendants too.
        ) as process,
    ):
        reader = threading.Thread(target=read_stderr, args=[process.stderr], daemon=True)
        reader.start()
        try:
            while process.returncode is None:
                remaining_seconds = start_time + timeout_seconds - time.monotonic()
                if remaining_seconds <= 0:
                    raise ModelError(f"{description} timed out after {timeout_seconds:g} s")
                try:
                    process.wait(min(remaining_seconds, _HEARTBEAT_SECONDS))
                except subprocess.TimeoutExpired:
                    log_progress(f"{description} is still running")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            reader.join()
        if status := process.returncode:
            reason = f"killed by signal {-status}" if status < 0 else " ".join(last_lines)
            raise ModelError(f"{description} failed: {reason or f'exit status {status}'}")
        stdout.seek(0)
        return stdout.read()
