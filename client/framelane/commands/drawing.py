"""Saves copies of the input images, annotated with their results."""

from __future__ import annotations

import io
import os
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from framelane.commands.annotation import draw_result, is_drawable
from framelane.commands.common import Reporter, UsageError
from framelane.images import apply_orientation
from framelane.results import Result
from framelane_server.frames.decoders.depth import UnknownWhiteLevelError
from framelane_server.frames.file_decoder import FileDecoder
from framelane_server.frames.layout import MAX_FRAME_SIDE, PixelFormat
from framelane_server.frames.preprocess import Preprocess

_THREAD_COUNT = min(os.cpu_count() or 1, 8)


class AnnotatedImageWriter:
    """Draws in a thread pool, and never overwrites an existing file."""

    def __init__(self, output_directory: str, reporter: Reporter) -> None:
        self._output_directory = Path(output_directory)
        try:
            self._output_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot create the directory {output_directory}: {error.strerror}"
            ) from None
        self._reporter = reporter
        self._executor = ThreadPoolExecutor(_THREAD_COUNT)
        self._pending_images: deque[tuple[str, str, Future[bytes]]] = deque()
        self._collision_counts: Counter[Path] = Counter()
        # The server has already enforced its own pixel limit on these files.
        self._decoder = FileDecoder(MAX_FRAME_SIDE**2)

    def add_image(self, path: str, relative_path: str, result: Result) -> None:
        """Queue the image to be saved at `relative_path`, with its extension changed to .jpg."""
        if not is_drawable(result):
            raise UsageError(
                "--draw cannot show this model's results: they are embeddings or tensors"
            )
        future = self._executor.submit(_render_jpeg, self._decoder, path, result)
        self._pending_images.append((path, relative_path, future))
        if len(self._pending_images) > _THREAD_COUNT:
            self._save_oldest_image()

    def close(self) -> None:
        while self._pending_images:
            self._save_oldest_image()
        self._executor.shutdown()

    def _save_oldest_image(self) -> None:
        path, relative_path, future = self._pending_images.popleft()
        try:
            self._write_new_file(
                (self._output_directory / relative_path).with_suffix(".jpg"), future.result()
            )
        except (OSError, ValueError) as error:
            self._reporter.log_error(f"cannot draw {path}: {error}")

    def _write_new_file(self, requested_path: Path, data: bytes) -> None:
        """Write to `requested_path`, with a numeric suffix if that file exists."""
        requested_path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            count = self._collision_counts[requested_path]
            target = (
                requested_path.with_stem(f"{requested_path.stem}-{count + 1}")
                if count
                else requested_path
            )
            try:
                with target.open("xb") as file:
                    file.write(data)
                return
            except FileExistsError:
                self._collision_counts[requested_path] += 1


def _read_image(decoder: FileDecoder, path: str) -> Image.Image:
    """Decode the file with the server's decoder, and return it upright, in RGB."""
    if not Path(path).is_file():
        raise ValueError("it is not a regular file, so it cannot be read again")
    data = memoryview(Path(path).read_bytes())
    try:
        layout, pixels = decoder.decode(data)
    except UnknownWhiteLevelError as error:  # Only the server has the model's white_level.
        preprocess = Preprocess(width=1, height=1, white_level=error.max_sample)
        layout, pixels = decoder.decode(data, preprocess=preprocess)
    except ModuleNotFoundError as error:
        raise ValueError(f"its format requires `pip install {error.name}`") from None
    mode = "L" if layout.format == PixelFormat.GREY else "RGB"
    image = Image.frombytes(mode, (layout.width, layout.height), pixels)
    return apply_orientation(image, layout.orientation).convert("RGB")


def _render_jpeg(decoder: FileDecoder, path: str, result: Result) -> bytes:
    image = _read_image(decoder, path)
    draw_result(image, result)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()
