"""Chooses a model's engines and the optimisation profiles that each is built for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from framelane_server.backends.verification import EnginePrecision
from framelane_server.common.tensors import Shape, TensorSpec
from framelane_server.frames.preprocess import Size, contains_size
from framelane_server.model import ImageModelInfo, Model, ModelInfo, ShapeRange

ProfileShapes = Mapping[str, ShapeRange]

_DEFAULT_BATCH_SIZES = (1, 4, 8, 16, 32, 48, 64)
_MAX_DEFAULT_BATCH_ELEMENTS = 16 * 3 * 640 * 640
# A bucket with more than this many times the smallest one's area is rarely used, and would set the
# size of every lane's activations. It runs only at the smallest batch size.
_MAX_BATCHED_AREA_RATIO = 2

# The default profiles, as (max batch size, max side): many small inputs, and a few large ones.
_DEFAULT_PROFILE_LIMITS = ((64, 256), (4, 1344))
_OPTIMAL_SIDE = 224
_MIN_SIDE_CANDIDATES = (1, 32, _OPTIMAL_SIDE)  # A convolution needs an input of its kernel's size.
_MAX_DYNAMIC_ELEMENTS = 1 << 24


class EngineSpec(NamedTuple):
    precision: EnginePrecision
    profiles: tuple[ProfileShapes, ...]  # Empty selects the default profiles.
    specialise: bool = False  # Whether to compile kernels for each shape that the engine runs.
    bucket: Size | None = None

    def __str__(self) -> str:
        if len(self.profiles) == 1 and is_static_profile(self.profiles[0]):
            first_shape = next(iter(self.profiles[0].values())).most
            batch = describe_batch(math.prod(first_shape[:1]), self.bucket)
            return f"{self.precision.upper()} for {batch}"
        return f"{self.precision.upper()} for a range of shapes"


def describe_batch(batch_size: int, bucket: Size | None) -> str:
    return f"batches of {batch_size}" + (f" at {bucket[0]}x{bucket[1]}" if bucket else "")


def get_buckets(info: ModelInfo) -> tuple[Size, ...]:
    """Return a model's buckets by ascending area, or none."""
    if isinstance(info, ImageModelInfo) and info.preprocess.buckets:
        return info.preprocess.input_sizes
    return ()


def get_bucket_inputs(info: ModelInfo, bucket: Size) -> list[TensorSpec]:
    assert isinstance(info, ImageModelInfo)
    pairs = zip(info.inputs, info.preprocess.get_input_shapes(bucket), strict=True)
    return [spec._replace(shape=(-1, *shape)) for spec, shape in pairs]


def is_static_profile(profile: ProfileShapes) -> bool:
    return all(shapes.least == shapes.most for shapes in profile.values())


def create_static_profile(inputs: Sequence[TensorSpec], batch_size: int) -> ProfileShapes:
    shapes = {spec.name: tuple(batch_size if n < 0 else n for n in spec.shape) for spec in inputs}
    return {name: ShapeRange(shape, shape, shape) for name, shape in shapes.items()}


def can_pad_batches(model: Model) -> bool:
    """Return whether a batch can run as a larger one, whose extra rows are ignored."""
    info = model.info
    return isinstance(info, ImageModelInfo) or (
        info.max_batch_size > 0
        and not model.build.profiles
        and all(-1 not in spec.shape[1:] for spec in (*info.inputs, *info.outputs))
    )


def choose_batch_sizes(model: Model) -> tuple[int, ...]:
    info = model.info
    if not isinstance(info, ImageModelInfo):
        sizes = model.batch_sizes or _DEFAULT_BATCH_SIZES
        return (*(size for size in sizes if size < info.max_batch_size), info.max_batch_size)
    if model.batch_sizes:
        return model.batch_sizes
    area = math.prod(_select_batched_sizes(info.preprocess.input_sizes)[-1])
    max_size = _MAX_DEFAULT_BATCH_ELEMENTS // (area * info.preprocess.channel_count)
    sizes = _DEFAULT_BATCH_SIZES if max_size >= 16 else (1, 2, 4, 8)
    sizes = tuple(size for size in sizes if size <= max(1, max_size))
    # Each batch size costs several engines.
    return (1, sizes[-1]) if info.preprocess.buckets and len(sizes) > 2 else sizes


def _select_batched_sizes(sizes: Sequence[Size]) -> list[Size]:
    max_area = _MAX_BATCHED_AREA_RATIO * math.prod(sizes[0])
    return [size for size in sizes if math.prod(size) <= max_area]


def _pair_buckets(batch_sizes: Sequence[int], buckets: Sequence[Size]) -> list[tuple[int, Size]]:
    """Return each engine's batch size and bucket.

    Padding costs a small batch little time, so only the largest batch size gets every bucket.
    """
    batched = _select_batched_sizes(buckets)
    outermost = [a for a in batched if not any(contains_size(b, a) for b in batched if b != a)]
    return [
        *((batch_sizes[0], bucket) for bucket in buckets if bucket not in batched),
        *itertools.product(batch_sizes[:-1], outermost),
        *itertools.product(batch_sizes[-1:], batched),
    ]


def choose_engine_specs(model: Model, precision: EnginePrecision) -> list[EngineSpec]:
    """Prefer static engines: they run up to twice as fast as dynamic ones, and in a CUDA graph."""
    inputs = model.info.inputs
    if buckets := get_buckets(model.info):
        return [
            EngineSpec(
                precision,
                (create_static_profile(get_bucket_inputs(model.info, bucket), batch_size),),
                specialise=True,
                bucket=bucket,
            )
            for batch_size, bucket in _pair_buckets(choose_batch_sizes(model), buckets)
        ]
    if can_pad_batches(model):
        profiles = (create_static_profile(inputs, size) for size in choose_batch_sizes(model))
        return [EngineSpec(precision, (profile,), specialise=True) for profile in profiles]
    static = create_static_profile([spec for spec in inputs if -1 not in spec.shape], 0)
    if len(static) == len(inputs):
        return [EngineSpec(precision, (static,), specialise=True)]
    return [EngineSpec(precision, tuple({**static, **profile} for profile in model.build.profiles))]


def generate_default_profiles(info: ModelInfo) -> Iterator[tuple[ProfileShapes, ...]]:
    """Yield the sets of profiles to try, in order, for a model that configures none."""
    (batch_size, side), (large_batch_size, large_side) = _DEFAULT_PROFILE_LIMITS
    batch_size = info.max_batch_size or batch_size
    limits = [(batch_size, side)]
    if any(-1 in spec.shape[1:] for spec in info.inputs):
        limits.append((min(large_batch_size, batch_size), large_side))
    for min_side in _MIN_SIDE_CANDIDATES:
        yield tuple(
            {spec.name: _create_range(spec.shape, min_side, *limit) for spec in info.inputs}
            for limit in limits
        )


def _create_range(shape: Shape, min_side: int, max_batch_size: int, max_side: int) -> ShapeRange:
    if shape[1:] == (-1, -1, -1):
        # TensorRT needs a static channel dimension, and exporters often leave it dynamic.
        shape = (shape[0], 3, -1, -1)
    max_side = min(max_side, int(_MAX_DYNAMIC_ELEMENTS ** (1 / max(1, shape[1:].count(-1)))))

    def resolve_shape(batch_size: int, side: int) -> Shape:
        side = min(side, max_side)
        return tuple(n if n >= 0 else side if axis else batch_size for axis, n in enumerate(shape))

    optimal_shape = resolve_shape(min(max_batch_size, 4), _OPTIMAL_SIDE)
    return ShapeRange(
        resolve_shape(1, min_side), optimal_shape, resolve_shape(max_batch_size, max_side)
    )
