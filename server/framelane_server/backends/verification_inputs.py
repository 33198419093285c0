"""The inputs that a network is verified, calibrated and profiled on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framelane_server.common.errors import InvalidInputError, StartupError
from framelane_server.common.tensors import Shape, TensorSpec
from framelane_server.frames.file_decoder import FileDecoder
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.frames.preprocess import Preprocess
from framelane_server.model import Model, ModelInfo, ShapeRange

MAX_VERIFICATION_IMAGES = 32
_SYNTHETIC_SIZE = 500, 375
_TENSOR_CASE_COUNT = 4  # For each profile.
_DEFAULT_DYNAMIC_SIZE = 64  # For a dynamic dimension that no profile specifies.

DecodedImage = tuple[FrameLayout, bytes | memoryview]


def generate_synthetic_images() -> list[DecodedImage]:
    """Returns seeded multi-octave noise, whose amplitude decays with frequency as in photos.

    Every other image is in portrait orientation.
    """
    rng = np.random.default_rng(0)
    images: list[DecodedImage] = []
    for index, decay in enumerate(np.linspace(0.45, 0.8, 8)):
        total = np.full((*_SYNTHETIC_SIZE[::-1], 3), 128.0)
        for octave in range(8):
            cells = rng.integers(0, 256, (2 << octave, 2 << octave, 3), np.uint8)
            field = Image.fromarray(cells).resize(_SYNTHETIC_SIZE, Image.Resampling.BICUBIC)
            total += (np.asarray(field) - 127.5) * decay**octave
        pixels = np.rot90(total.clip(0, 255).astype(np.uint8), index % 2)
        layout = FrameLayout.create_packed(PixelFormat.RGB, pixels.shape[1], pixels.shape[0], 1)
        images.append((layout, pixels.tobytes()))
    return images


def get_optimal_shapes(model: Model) -> list[list[Shape]]:
    """Returns the optimal shape of each input, for each profile or for a default one."""

    def get_shape(spec: TensorSpec, profile: Mapping[str, ShapeRange]) -> Shape:
        if spec.name in profile:
            return profile[spec.name].usual
        sizes = enumerate(spec.shape)
        return tuple(n if n >= 0 else _DEFAULT_DYNAMIC_SIZE if axis else 1 for axis, n in sizes)

    profiles = model.build.profiles or ({},)
    return [[get_shape(spec, profile) for spec in model.info.inputs] for profile in profiles]


def generate_synthetic_tensors(
    info: ModelInfo, shapes: Sequence[Shape]
) -> list[list[NDArray[Any]]]:
    """Returns seeded sets of inputs: floats in [0, 1), any uint8, and other integers of 0 or 1."""
    rng = np.random.default_rng(0)

    def generate_tensor(dtype: str, shape: Shape) -> NDArray[Any]:
        if np.dtype(dtype).kind == "f":
            return np.asarray(rng.random(shape), dtype)
        return np.asarray(rng.integers(0, 256 if dtype == "uint8" else 2, shape), dtype)

    inputs = [(spec.dtype, shape) for spec, shape in zip(info.inputs, shapes, strict=True)]
    return [list(starmap(generate_tensor, inputs)) for _ in range(_TENSOR_CASE_COUNT)]


def replace_integers(inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Sets every integer to 1, which unlike 0 is valid as a divisor and as a size."""
    return [array if array.dtype.kind == "f" else np.ones_like(array) for array in inputs]


def list_visible_files(directory: Path) -> list[Path]:
    """Lists `directory` recursively, sorted. Hidden files are often thumbnails or duplicates."""
    paths = sorted(path.relative_to(directory) for path in directory.rglob("*"))
    return [directory / path for path in paths if not any(p.startswith(".") for p in path.parts)]


def iterate_images(
    paths: Iterable[Path], decoder: FileDecoder, preprocess: Preprocess | None
) -> Iterator[tuple[memoryview, DecodedImage]]:
    """Yields each file's content and decoded image. Skips paths that are not images."""
    for path in paths:
        try:
            if path.is_file():
                file = memoryview(path.read_bytes())
                yield file, decoder.decode(file, preprocess=preprocess)
        except InvalidInputError:
            continue
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from error


def read_verification_images(
    directory: Path, max_pixels: int, preprocess: Preprocess | None = None
) -> list[DecodedImage]:
    """Decodes the first `MAX_VERIFICATION_IMAGES` images under `directory`, sorted by path."""
    files = iterate_images(list_visible_files(directory), FileDecoder(max_pixels), preprocess)
    images = [image for _, image in islice(files, MAX_VERIFICATION_IMAGES)]
    if not images:
        raise StartupError(f"--verify-images: there is no readable image in {directory}")
    return images
