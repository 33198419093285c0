"""Runs an ONNX graph on ONNX Runtime's CPU provider, the reference for every other runtime."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from framelane_server.backends.thread_lane import convert_run_error, format_runtime_error
from framelane_server.common.errors import ModelError
from framelane_server.common.hardware import count_usable_cores
from framelane_server.common.memory import create_memfd
from framelane_server.graphs.integer_division import guard_integer_division

# ONNX Runtime sends usage events unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_FATAL_SEVERITY = 4  # Errors reach the caller as exceptions, so they are not printed too.


@functools.cache
def is_installed() -> bool:
    """ONNX Runtime has no build for Python 3.15."""
    return importlib.util.find_spec("onnxruntime") is not None


class OnnxRuntimeNetwork:
    """An inference session. It is thread-safe, so all the lanes of a model share it."""

    def __init__(self, name: str, graph: onnx.ModelProto, enable_profiling: bool = False) -> None:
        """With `enable_profiling`, the session records the durations for `get_layer_timings`."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_SEVERITY
        options.intra_op_num_threads = count_usable_cores()
        # Each session has a thread pool, and a spinning one takes cores from the other models.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if enable_profiling:
            self._profile_directory = tempfile.TemporaryDirectory()
            options.enable_profiling = True
            options.profile_file_prefix = f"{self._profile_directory.name}/profile"
        self._input_names = [value.name for value in graph.graph.input]
        # A session that is created from bytes retains them, as a second copy of the weights.
        with os.fdopen(create_memfd("graph"), "wb") as file:
            file.write(guard_integer_division(graph).SerializeToString())
            file.flush()
            try:
                self._session = onnxruntime.InferenceSession(
                    f"/proc/self/fd/{file.fileno()}",
                    options,
                    providers=["CPUExecutionProvider"],
                    enable_fallback=False,
                )
            except Exception as error:  # Its exception types have no common base class.
                reason = format_runtime_error(error).rpartition(" failed:")[2].strip()
                raise ModelError(f"ONNX Runtime cannot run {name}: {reason}") from error

    def create_infer_request(self) -> OnnxRuntimeNetwork:
        return self

    def run(self, inputs: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        feeds = dict(zip(self._input_names, inputs, strict=True))
        try:
            return tuple(self._session.run(None, feeds))
        except Exception as error:
            raise convert_run_error(error) from None

    def get_layer_timings(self) -> list[tuple[str, float]]:
        """Ends profiling, and returns each node's mean duration over the runs so far."""
        with self._profile_directory:
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
        microseconds = defaultdict(list)
        for event in events:
            if event["name"].endswith("_kernel_time"):
                node = event["name"].removesuffix("_kernel_time")
                microseconds[f"{node} ({event['args']['op_name']})"].append(event["dur"])
        return [(node, sum(runs) / len(runs) / 1e6) for node, runs in microseconds.items()]
