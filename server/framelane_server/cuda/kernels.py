"""Compiles and launches the CUDA kernels. Pointer arguments are passed as integer addresses."""

from __future__ import annotations

import fnmatch
import functools
from importlib.resources import files
from typing import Any

import cupy as cp
import numpy as np

from framelane_server.common.tensors import TensorSpec
from framelane_server.frames.layout import expand_background
from framelane_server.frames.preprocess import FILTER_SUPPORT, Preprocess, Size

_TILE, _WARPS = 32, 8  # Must match resize.cu.
_C_TYPES = {
    "float32": "float",
    "float16": "Half",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int32": "int",
    "int64": "long long",
    "bool": "bool",
}


@functools.cache
def read_kernel_source(file_name: str) -> str:
    """Return the source in `file_name`, preceded by its headers."""
    directory = files(__package__)
    names = sorted(path.name for path in directory.iterdir())
    jpeg_headers = fnmatch.filter(names, "jpeg*.cuh") if file_name.startswith("jpeg_") else ()
    parts = "common.cuh", *jpeg_headers, file_name
    return "".join((directory / part).read_text() for part in parts)


@functools.cache
def _compile_kernel(source: str, name: str) -> Any:
    return cp.RawKernel(source, name, options=("--std=c++17",))


def launch_kernel(
    stream: Any,
    file_name: str,
    name: str,
    grid: tuple[int, ...],
    thread_count: int,
    arguments: tuple[Any, ...],
) -> None:
    with stream:
        _compile_kernel(read_kernel_source(file_name), name)(grid, (thread_count,), arguments)


def generate_resize_source(settings: Preprocess, image: TensorSpec, mask: TensorSpec | None) -> str:
    """Specialise resize.cu. `image` is an engine's input, after any space-to-depth rewrite."""
    size = (mask.shape[2], mask.shape[1]) if mask and settings.buckets else settings.input_sizes[0]
    shape, _ = settings.get_input_shapes(size)
    is_rewritten = -1 not in image.shape[1:] and image.shape[1:] != shape
    block_size = size[1] // image.shape[1] if is_rewritten else 1
    background = expand_background(settings.background or (0,))
    pad_values = np.broadcast_to(settings.pad_value, 3).astype(float).tolist()
    macros = {
        "CHANNELS": settings.channel_count,
        "REVERSED": int(settings.channels == "bgr"),
        "PLANAR": int(settings.layout == "planar" and block_size == 1),
        "BLOCK": block_size,
        "DEPTH": image.shape[-1] if block_size > 1 else settings.channel_count,
        "SUPPORT": FILTER_SUPPORT[settings.interpolation],
        "PILLOW": int(settings.resizer == "pillow"),
        "COMPOSITE": int(settings.background is not None),
        **{f"BACKGROUND_{band}": value for band, value in zip("RGB", background, strict=True)},
        "PAD_VALUE(c)": "float((c) == 0 ? {!r} : (c) == 1 ? {!r} : {!r})".format(*pad_values),
        "ZERO_PADDING": int(settings.fit == "pad"),
        "MEAN_IMAGE": int(settings.mean_image is not None),
        "TENSOR_TYPE": _C_TYPES[settings.dtype],
        "TENSOR_PLANAR": int(settings.layout == "planar"),
        "INPUT_TYPE": _C_TYPES[image.dtype],
        "MASK": int(mask is not None),
        "MASK_TYPE": _C_TYPES[mask.dtype] if mask else "float",
    }
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return definitions + read_kernel_source("resize.cu")


class ResizeKernel:
    def __init__(
        self, settings: Preprocess, image: TensorSpec, mask: TensorSpec | None = None
    ) -> None:
        self._kernel = _compile_kernel(generate_resize_source(settings, image, mask), "make_inputs")
        self._sizes = {size: _get_size_arguments(*size) for size in settings.input_sizes}
        self._default_size = settings.input_sizes[-1]
        self._means = cp.asarray(np.ascontiguousarray(settings.get_means(), np.float32))
        self._gains = cp.asarray(settings.compute_gains())
        cp.cuda.get_current_stream().synchronize()

    def launch(
        self,
        stream: Any,
        samples: int,
        sample_count: int,
        images: int,
        masks: int,
        bucket: Size | None = None,
    ) -> None:
        tile_counts, size = self._sizes[bucket or self._default_size]
        arguments = samples, self._means, self._gains, images, masks, *size
        with stream:
            self._kernel((*tile_counts, sample_count), (_TILE, _WARPS), arguments)


def _get_size_arguments(width: int, height: int) -> tuple[Size, tuple[np.int32, np.int32]]:
    """Returns the grid's tile counts, and the kernel's last two arguments."""
    return (-(-width // _TILE), -(-height // _TILE)), (np.int32(width), np.int32(height))
