"""Splits images into requests, and matches the results to the images. Makes no calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import cast

import grpc
import numpy as np

from framelane.encoding import Parts, count_bytes, create_error_result, encode_image_field
from framelane.errors import FramelaneError, has_retryable_error
from framelane.frames import Image
from framelane.results import Result
from framelane_proto.v1 import vision_pb2 as pb

# The server batches across requests. Small ones spread over its front ends and start sooner.
IMAGES_PER_REQUEST = 16
BYTES_PER_REQUEST = 4 * 2**20
# After this many images both limits double, which halves the client's overhead for a long job.
_SMALL_REQUESTS_IMAGE_COUNT = 256
_MAX_SHARED_REQUEST_BYTES = 2 * BYTES_PER_REQUEST - 2**16

# Any other iterable may reuse one buffer for each image that it yields.
MATERIALIZED_TYPES = (list, tuple, np.ndarray)


class Batch:
    """Consecutive images: those of one request, and those whose result is determined locally."""

    def __init__(self, header: bytes) -> None:
        self.byte_count = 0
        self.has_large_image = False  # It is sent alone.
        self.is_last = False
        self.pending_images: dict[int, Parts] = {}  # By index in the batch.
        self._header = header
        self._results: list[Result | None] = []

    def __len__(self) -> int:
        return len(self._results)

    def add_image(self, parts: Parts, byte_count: int) -> None:
        self.pending_images[len(self._results)] = parts
        self._results.append(None)
        self.byte_count += byte_count
        self.has_large_image |= byte_count >= BYTES_PER_REQUEST

    def add_local_result(self, result: pb.Result) -> None:
        self._results.append(Result(result))

    def serialize_request(self) -> bytes:
        """Return the serialised InferRequest for the pending images."""
        return b"".join([self._header, *chain.from_iterable(self.pending_images.values())])

    def apply_response(self, response: pb.InferResponse) -> bool:
        """Store the results; retryable errors stay pending. Return whether any image completed."""
        sent, version = self.pending_images, response.version
        results = get_checked_results(response, len(sent))
        self.pending_images = {}
        for index, result in zip(sent, results, strict=True):
            self._results[index] = Result(result, version)
            if has_retryable_error(result):
                self.pending_images[index] = sent[index]
        return len(self.pending_images) < len(sent)

    def fail_pending_images(self, reason: str) -> None:
        for index in self.pending_images:
            self._results[index] = Result(create_error_result(reason, "INVALID_ARGUMENT"))
        self.pending_images = {}

    def get_results(self) -> list[Result]:
        return cast(list[Result], self._results)


def get_checked_results(response: pb.InferResponse, image_count: int) -> Sequence[pb.Result]:
    results = response.results
    if len(results) != image_count:
        message = f"the server returned {len(results)} results for {image_count} images"
        raise FramelaneError(message, grpc.StatusCode.INTERNAL)
    return results


def iterate_batches(images: Iterable[Image], header: bytes) -> Iterator[Batch]:
    """Read `images` lazily. `header` is a serialised InferRequest without images."""
    total_count = len(images) if isinstance(images, MATERIALIZED_TYPES) else None
    batch = Batch(header)
    try:
        for read_count, image in enumerate(images, 1):
            parts = encode_image_field(image, pb.InferRequest.IMAGES_FIELD_NUMBER)
            if isinstance(parts, pb.Result):
                batch.add_local_result(parts)
            else:
                if total_count is None:
                    parts = list(map(bytes, parts))
                byte_count = count_bytes(parts)
                if batch.byte_count and (
                    byte_count >= BYTES_PER_REQUEST
                    or batch.byte_count + byte_count > _MAX_SHARED_REQUEST_BYTES
                ):
                    # Other images must not push this one over the server's size limit.
                    yield batch
                    batch = Batch(header)
                batch.add_image(parts, byte_count)
            scale = 1 if read_count <= _SMALL_REQUESTS_IMAGE_COUNT else 2
            is_full = (
                len(batch) >= scale * IMAGES_PER_REQUEST
                or batch.byte_count >= scale * BYTES_PER_REQUEST
                or batch.has_large_image
            )
            if is_full and read_count != total_count:
                yield batch
                batch = Batch(header)
    except Exception:
        if batch:  # The images that precede the iterable's exception still get results.
            yield batch
        raise
    if batch:
        batch.is_last = True
        yield batch
