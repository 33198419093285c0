"""The base of the tasks that return a map: one value for each pixel of the image or region.

The network's map covers its entire input, at any resolution. The part that covers the image is
resized to the image, so that padding contributes nothing.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane_server.common.errors import ModelError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import TensorSpec, format_tensor_specs
from framelane_server.tasks import base
from framelane_server.tasks.base import FloatArray, NamedArrays

SIZES = "SIZES"  # Each map's height and width. They are -1 in an invalid row.

_THREADS = 256
_MAX_BLOCKS = 1024  # For each row. Each thread then loops.


class MapAxis(NamedTuple):
    """Where the pixels of one axis of a region are in the network's map, as in maps.cu."""

    positions: NDArray[np.float64]  # 0 is the centre of the map's pixel `window.start`.
    window: slice  # The map's pixels that the image covers.

    def compute_taps(self, is_bicubic: bool) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Returns PyTorch's indices in `window` and their weights, each (taps, pixels)."""
        support = 2 if is_bicubic else 1
        taps = np.floor(self.positions) + np.arange(1 - support, support + 1)[:, None]
        x, a = abs(taps - self.positions), -0.75
        weights = 1 - x
        if is_bicubic:
            inner, outer = ((a + 2) * x - a - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
            weights = np.where(x < 1, inner, outer)
        return self.clip_indices(taps), weights.astype(np.float32)

    def split_cells(self) -> list[tuple[slice, NDArray[np.float32]]]:
        """For each index in `window`: the pixels whose first tap it is, and their offsets."""
        count = self.window.stop - self.window.start
        positions = self.positions.clip(0, count - 1)
        offsets = (positions % 1).astype(np.float32)
        bounds = np.searchsorted(positions, np.arange(count + 1)).tolist()
        return [(slice(*pair), offsets[slice(*pair)]) for pair in itertools.pairwise(bounds)]

    def clip_indices(self, indices: NDArray[Any]) -> NDArray[np.intp]:
        return indices.clip(0, self.window.stop - self.window.start - 1).astype(np.intp)


class MapTask[ConfigT](base.Task[ConfigT]):
    map_height: int  # Set by `_set_map_size`, as is `map_width`.
    map_width: int

    @property
    @abc.abstractmethod
    def aligns_corners(self) -> bool: ...

    def _set_map_size(self, height: int, width: int, hint: str = "") -> None:
        """Raises `ModelError` unless a map of that size can cover every pixel of an image."""
        settings, self.map_height, self.map_width = self.preprocess, height, width
        if (
            settings.fit == "crop"
            or settings.resize_width > settings.width
            or settings.resize_height > settings.height
        ):
            raise ModelError(
                f"a {self.name} map covers the entire image, but the preprocessing crops it: "
                'use fit = "stretch", "letterbox" or "pad", with no resize beyond the input'
            )
        # Either side may have been rounded by one pixel.
        excess = abs(width * settings.height - height * settings.width)
        if excess > settings.width + settings.height:
            raise ModelError(
                f"{format_tensor_specs(*self.signature.outputs)} would be a {width}x{height} map, "
                f"unlike the {settings.width}x{settings.height} input in aspect ratio{hint}"
            )

    def _get_result_specs(self, top_k: int) -> Sequence[TensorSpec]:
        return [TensorSpec(SIZES, "int32", (-1, 2))]

    def _find_valid_maps(self, maps: FloatArray) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(maps.reshape(len(maps), -1)).all(axis=1))

    def postprocess_cpu(
        self, outputs: Sequence[FloatArray], samples: NDArray[np.void], request: InferenceRequest
    ) -> NamedArrays:
        sizes = samples["region"][:, [3, 2]]
        sizes[~self._find_valid_maps(outputs[0])] = -1
        return {SIZES: sizes}

    def find_valid_rows(self, arrays: NamedArrays) -> NDArray[np.bool_]:
        return np.asarray(arrays[SIZES][:, 0] > 0)

    def get_raster_shape(self, row: Mapping[str, bytes]) -> tuple[int, ...]:
        return tuple(memoryview(row[SIZES]).cast("i"))

    def create_result(self, arrays: Mapping[str, Any]) -> Any:
        return self.result_type(arrays[base.RASTER], arrays[SIZES], arrays.get(base.LOGITS))

    def _locate_pixels(self, sample: np.void) -> tuple[MapAxis, MapAxis]:
        """Returns the rows and columns of `sample`'s region."""
        _, _, width, height = sample["region"].tolist()
        resized_width, resized_height, left, top = sample["placement"].tolist()
        return (
            self._locate_axis(height, resized_height, top, self.preprocess.height, self.map_height),
            self._locate_axis(width, resized_width, left, self.preprocess.width, self.map_width),
        )

    def _locate_axis(
        self, size: int, resized_size: int, offset: int, input_size: int, map_size: int
    ) -> MapAxis:
        if self.aligns_corners:
            scale = (map_size - 1) / max(1, input_size - 1)
            origin, step = offset * scale, scale * (resized_size - 1) / max(1, size - 1)
        else:
            step = map_size / input_size * resized_size / size
            origin = offset * map_size / input_size + step / 2 - 0.5
        start = offset * map_size // input_size
        stop = min(map_size, -(-(offset + resized_size) * map_size // input_size))
        return MapAxis(origin - start + step * np.arange(size), slice(start, stop))


class MapKernels:
    """A `GpuRasteriser` that launches two kernels of maps.cu, each with its own `arguments` last.

    The first checks the network's maps, and the second resizes them.
    """

    def __init__(
        self, task: MapTask[Any], check_kernel: str, render_kernel: str, *arguments: Any
    ) -> None:
        from framelane_server.cuda.kernels import launch_kernel

        self._launch_kernel = launch_kernel
        self._check_kernel, self._render_kernel = check_kernel, render_kernel
        self._arguments = arguments  # Any allocation in them lives as long as this object.
        self._pixel_bytes = task.raster_pixel_bytes
        self._map_pixel_count = task.map_width * task.map_height
        sizes = task.preprocess.width, task.preprocess.height, task.map_width, task.map_height
        self._geometry = (*map(np.int32, (*sizes, task.aligns_corners)),)

    def __call__(
        self,
        stream: Any,
        inputs: Sequence[int],
        samples_address: int,
        row_count: int,
        request: InferenceRequest,
        outputs: Mapping[str, int],
    ) -> None:
        sizes, pixel_count = outputs[SIZES], self._map_pixel_count
        self._launch_kernel(
            stream, "maps.cu", "write_sizes", (row_count,), 1, (samples_address, sizes)
        )
        arguments = inputs[0], np.int32(pixel_count), sizes
        self._launch(stream, self._check_kernel, pixel_count, row_count, arguments)

    def render_rasters(
        self,
        stream: Any,
        inputs: Sequence[int],
        samples_address: int,
        request: InferenceRequest,
        outputs: Mapping[str, int],
        targets_address: int,
        byte_counts: NDArray[np.int64],
    ) -> None:
        pixel_count = int(byte_counts.max()) // self._pixel_bytes
        arguments = inputs[0], samples_address, targets_address, *self._geometry
        self._launch(stream, self._render_kernel, pixel_count, len(byte_counts), arguments)

    def _launch(
        self, stream: Any, name: str, pixel_count: int, row_count: int, arguments: tuple[Any, ...]
    ) -> None:
        grid = min(_MAX_BLOCKS, 1 + pixel_count // _THREADS), row_count
        arguments += tuple(getattr(each, "ptr", each) for each in self._arguments)
        self._launch_kernel(stream, "maps.cu", name, grid, _THREADS, arguments)
