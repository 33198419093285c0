"""The in-process API: runs a model on arrays that are already on the GPU, with no gRPC or copy."""

from __future__ import annotations

import dataclasses
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import cupy as cp
import numpy as np
from numpy.typing import NDArray

from framelane.frames import Pixels
from framelane.regions import resolve_regions
from framelane_server.backends.factory import check_gpu
from framelane_server.backends.output_checks import resolve_outputs
from framelane_server.backends.tensorrt.engine import read_plan_signature
from framelane_server.backends.tensorrt.lane import ImageRunner
from framelane_server.backends.tensorrt.loader import load_verified_engines
from framelane_server.backends.tensorrt.outputs import allocate_outputs
from framelane_server.backends.tensorrt.runner import EngineRunner, InputBinding
from framelane_server.backends.text_encoder import load_text_embeddings
from framelane_server.common.config import get_default_cache_dir
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.request import InferenceRequest, copy_texts
from framelane_server.cuda.device import create_event, runtime
from framelane_server.frames import layout, preprocess
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from framelane_server.model import ImageModelInfo
from framelane_server.scheduling.text_embeddings import run_steps
from framelane_server.tasks.base import LOGITS, RASTER
from framelane_server.tasks.zero_shot import attach_embeddings

_DLPACK_CUDA = (2, 13)  # Device and managed memory.
_MAX_PIXELS = 1 << 32  # The caller owns the frames, so nothing is allocated for them.
_DEFAULT_LANE_COUNT = 3


class Batch:
    """Work that is queued on the GPU. `inputs_read` and `done` are `cupy.cuda.Event`s."""

    def __init__(self, outputs: Any, inputs_read: Any, done: Any) -> None:
        self._outputs = outputs
        self.inputs_read = inputs_read  # After this, the frames may be overwritten.
        self.done = done

    def on_gpu(self) -> Any:
        """Returns CuPy arrays without blocking, and makes the current stream wait for them."""
        cp.cuda.get_current_stream().wait_event(self.done)
        return self._outputs

    def on_host(self) -> Any:
        """Blocks, and returns NumPy arrays."""
        self.done.synchronize()
        return _copy_to_host(self._outputs)


def _copy_to_host(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copy_to_host(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_copy_to_host, value))
    if isinstance(value, tuple):
        return type(value)(*map(_copy_to_host, value))
    return None if value is None else value.get()


class Pipeline:
    """One model on one GPU. `model` is its directory or its `hf://` name. Thread-safe."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: int = 0,
        lanes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._device = device
        check_gpu(device)
        cache = Path(cache_dir or get_default_cache_dir())
        with cp.cuda.Device(device):
            loaded = load_model(parse_source(os.fspath(model)), cache, read_plan_signature)
            loaded = resolve_outputs(loaded, cache)
            self._info = info = loaded.info
            if isinstance(info, ImageModelInfo) and info.tile_size:
                raise ModelError(f"{info.name} sets tile_size, and only the server tiles images")
            self._text_cache = load_text_embeddings(loaded, device)
            engines = load_verified_engines(loaded, cache)
            runner_type = ImageRunner if isinstance(info, ImageModelInfo) else EngineRunner
            lane_count = lanes or loaded.lanes or _DEFAULT_LANE_COUNT
            self._lanes = deque(_Lane(runner_type(engines)) for _ in range(lane_count))
        self.labels: tuple[str, ...] = ()
        if isinstance(info, ImageModelInfo):
            self.labels = info.task.get_labels(InferenceRequest())
        self._lock, self._text_lock = threading.Lock(), threading.Lock()
        # A garbage-collected pipeline must not free memory that its queued work is using.
        self._finalizer = weakref.finalize(self, _drain_lanes, self._lanes)

    def submit(
        self,
        frames: Iterable[Any],
        *,
        top_k: int = 0,
        min_score: float | None = None,
        logits: bool = False,
        normalise: bool | None = None,
        candidate_labels: Sequence[str] = (),
    ) -> Batch:
        """Queues frames after the work on the caller's current stream.

        A frame is a `Pixels`, or an RGB array. Arrays are CuPy's, or any library's that has
        DLPack. This blocks only while every lane is busy, while new labels are embedded, or
        until the size of masks is known. An invalid frame raises ValueError.
        """
        if not isinstance(info := self._info, ImageModelInfo):
            raise InvalidInputError(f"{info.name} is a tensor model: call submit_tensors")
        if top_k < 0:
            raise InvalidInputError(f"top_k must be at least 0, got {top_k}")
        top_k, min_score = info.task.resolve_options(top_k, min_score)
        has_rasters = bool(info.task.raster_spec) and not info.task.raster_holds_logits
        request = InferenceRequest(
            top_k=top_k,
            min_score=min_score,
            include_logits=bool(logits) or info.task.raster_holds_logits,
            candidate_labels=_check_texts(candidate_labels, "candidate_labels"),
            normalise=normalise,
        )
        request = self._attach_embeddings(info.task.resolve_request(request))
        with cp.cuda.Device(self._device):
            references: list[Any] = []
            records = []
            try:
                for frame in [frames] if isinstance(frames, Pixels) else frames:
                    records.append(_pack_frame(info, frame, references))
            except ValueError as error:
                raise InvalidInputError(f"frame {len(records)}: {error}") from None
            samples = np.frombuffer(b"".join(records), preprocess.SAMPLE_DTYPE)
            with self._lock:
                lane = self._acquire_lane()
                runner, step = lane.runner, lane.runner.max_batch_size
                arrays = allocate_outputs(info.task, len(samples), request, cp.empty)
                rasters: list[Any] = []
                lane.begin_batch(references, arrays, rasters, request)
                runner.inputs_read, runner.done = create_event(), lane.done
                for start in range(0, len(samples), step):
                    runner.inputs_read.synchronize()
                    part = samples[start : start + step]
                    rows: dict[str, Any] = {k: a[start : start + step] for k, a in arrays.items()}
                    runner.launch(part, request, {name: a.data.ptr for name, a in rows.items()})
                    if has_rasters:
                        rasters += _render_rasters(runner, part, request, rows)
                outputs = arrays | {RASTER: rasters} if has_rasters else arrays
                return Batch(info.task.create_result(outputs), runner.inputs_read, lane.done)

    def submit_tensors(self, inputs: Mapping[str, Any]) -> Batch:
        """Queues one request for a tensor model. Its outputs are a dictionary."""
        if isinstance(info := self._info, ImageModelInfo):
            raise InvalidInputError(f"{info.name} is an image model: call submit")
        names = [spec.name for spec in info.inputs]
        if set(inputs) != set(names):
            raise InvalidInputError(f"the model's inputs are {names}, not {list(inputs)}")
        with cp.cuda.Device(self._device):
            arrays = [cp.asarray(_check_device(_import_array(inputs[n])), order="C") for n in names]
            for spec, array in zip(info.inputs, arrays, strict=True):
                spec.validate_input(array.dtype.name, array.shape)
            info.count_rows([array.shape for array in arrays])
            bindings = [InputBinding(array.shape, array.data.ptr, on_gpu=True) for array in arrays]
            with self._lock:
                lane, inputs_read = self._acquire_lane(), create_event()
                lane.begin_batch(arrays, inputs_read)
                with lane.runner.stream:
                    try:
                        buffers = lane.runner.run([bindings], inputs_read)
                        outputs = {name: array.copy() for name, array in buffers.items()}
                    finally:
                        lane.done.record()
                return Batch(outputs, inputs_read, lane.done)

    def embed_texts(self, texts: Sequence[str], *, normalise: bool = True) -> NDArray[np.float32]:
        """Blocks, and returns a row for each text, in the space of the image embeddings."""
        if self._text_cache is None:
            raise InvalidInputError(f"{self._info.name} embeds no texts: it is not zero-shot")
        if not (texts := _check_texts(texts, "texts")):
            raise InvalidInputError("texts is empty")
        with self._text_lock:
            return run_steps(self._text_cache.embed_texts(texts, normalise))

    def close(self) -> None:
        """Waits for the queued work, and releases its frames and the lanes."""
        with self._lock:
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _attach_embeddings(self, request: InferenceRequest) -> InferenceRequest:
        if (cache := self._text_cache) is None:
            return request
        labels = request.candidate_labels
        with self._text_lock:
            if (embeddings := cache.find_labels(labels)) is None and labels:
                cache.add_labels(labels, embeddings := run_steps(cache.embed_labels(labels)))
        return attach_embeddings(request, embeddings) if embeddings else request

    def _acquire_lane(self) -> _Lane:
        if not self._lanes:
            raise ValueError("the pipeline is closed")
        self._lanes.rotate(-1)
        self._lanes[-1].done.synchronize()
        return self._lanes[-1]


class _Lane:
    def __init__(self, runner: Any) -> None:
        self.runner = runner  # An `ImageRunner` for images, or else an `EngineRunner`.
        self.done = create_event()

    def begin_batch(self, *references: object) -> None:
        """Waits on the caller's stream, and keeps `references` alive until the next batch."""
        self._references = references
        ready, self.done = create_event(), create_event()
        ready.record()
        self.runner.stream.wait_event(ready)


def _render_rasters(
    runner: Any, samples: NDArray[np.void], request: InferenceRequest, arrays: Mapping[str, Any]
) -> list[Any]:
    """Queues the rasters of the runner's last batch, whose other outputs are `arrays`."""
    task = runner.info.task
    if task.raster_pixel_bytes:
        sizes = task.measure_rasters(samples, {})
        shapes = samples["region"][:, :1:-1].tolist()
    else:
        runner.done.synchronize()
        host_arrays = {name: array.get() for name, array in arrays.items() if name != LOGITS}
        sizes = task.measure_rasters(samples, host_arrays) * task.find_valid_rows(host_arrays)
        shapes = sizes[:, None].tolist()
    rasters = [cp.empty(shape, task.raster_spec.dtype) for shape in shapes]
    # The pool may reuse memory that work on the caller's stream still reads.
    (allocated := create_event()).record()
    runner.stream.wait_event(allocated)
    outputs = {name: array.data.ptr for name, array in arrays.items()}
    runner.rasters.launch_kernels(request, outputs, [each.data.ptr for each in rasters], sizes)
    runner.done.record(runner.stream)
    return rasters


def _check_texts(texts: Sequence[str], name: str) -> tuple[str, ...]:
    if isinstance(texts, str):
        raise TypeError(f"{name} must be a list of strings, not a string")
    return copy_texts(texts, name)


def _drain_lanes(lanes: deque[_Lane]) -> None:
    for lane in lanes:
        lane.done.synchronize()
    lanes.clear()


def _pack_frame(info: ImageModelInfo, frame: Any, references: list[Any]) -> bytes:
    """Returns the frame's samples, and adds the objects that own its memory to `references`."""
    if not isinstance(frame, Pixels):
        frame = Pixels(frame)
    is_planar = isinstance(frame.data, tuple | list)
    arrays = frame.data if is_planar else (frame.data,)
    if not all(type(array) is cp.ndarray for array in arrays):
        arrays = tuple(map(_import_array, arrays))
        frame = dataclasses.replace(frame, data=arrays if is_planar else arrays[0])
    planes = [_make_rows_contiguous(plane) for plane in frame.get_planes()]
    references += frame, planes
    height, width = planes[0].shape[:2]
    layout.check_image_size(width, height, _MAX_PIXELS)
    source = layout.FrameLayout(
        layout.PixelFormat(frame.wire_format),
        width,
        height,
        tuple(plane.data.ptr for plane in planes),
        tuple(plane.strides[0] if len(plane) > 1 else 0 for plane in planes),
        bt709=bool(frame.wire_matrix),
        full_range=frame.full_range,
        white_level=frame.white_level or 255.0,
    )
    if source.format in layout.FLOAT_FORMATS:
        layout.check_float_frame(source.white_level, source.offsets + source.pitches)
    if frame.regions is None:
        return preprocess.pack_samples(info.preprocess, source, ())
    regions = preprocess.create_regions(resolve_regions(frame.regions))
    return preprocess.pack_samples(info.preprocess, source, regions) if regions else b""


def _make_rows_contiguous(plane: Any) -> Any:
    """Returns `plane` if its rows are contiguous and its pitch fits 32 bits, or else a copy."""
    pitch, *strides = _check_device(plane).strides
    size = plane.itemsize
    packed = [size] if plane.ndim == 2 else [size * plane.shape[2], size]
    return plane if strides == packed and 0 <= pitch < 1 << 32 else cp.ascontiguousarray(plane)


def _check_device(array: Any) -> Any:
    if array.data.device_id != (device := runtime.getDevice()):
        raise InvalidInputError(f"the array is on GPU {array.data.device_id}, not on GPU {device}")
    return array


def _import_array(array: Any) -> Any:
    """Imports through DLPack, which also makes CuPy's stream wait for the exporting library's."""
    if not hasattr(array, "__dlpack__") or array.__dlpack_device__()[0] not in _DLPACK_CUDA:
        raise InvalidInputError(f"expected an array on the GPU, got a host {type(array).__name__}")
    return cp.from_dlpack(array)
