"""Translates the Transformers image processors that keep aspect ratios into `Preprocess`.

The library gives each image its own input size. Here the image is padded to one of a few buckets.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from framelane_server.frames.preprocess import Preprocess, Size, compute_bounding_size
from framelane_server.loaders.config_tables import Side
from framelane_server.loaders.huggingface.processors import (
    IMAGENET,
    PROCESSORS,
    FixedSize,
    apply_pixel_settings,
    check_padding,
    read_class_name,
    read_size,
)
from framelane_server.loaders.model_config import Table

_DETR = replace(IMAGENET, resample=2)
_DETR_STRIDE = 32
_YOLOS_SIZE_MULTIPLE = 16
# DPT's resize has no limit, but a bucket must. This one covers the widest cinema formats.
_MAX_DEPTH_ASPECT_RATIO = 2.5
_BOUNDS_KEYS = {"max_height", "max_width"}


def read_detr_processor(processor: Table, _config: Table) -> Preprocess:
    preprocess = _read_detector_processor(processor, "Detr")
    if not preprocess.shortest_side:
        return preprocess
    short_side, side = preprocess.shortest_side, preprocess.width
    buckets = _create_buckets((short_side,) * 2, side, _DETR_STRIDE, (4 / 3, 3 / 2), ())
    # The square is the shape of a caller's preprocessed tensors.
    return replace(preprocess, buckets=tuple(dict.fromkeys([*buckets, (side, side)])))


def read_yolos_processor(processor: Table, _config: Table) -> Preprocess:
    preprocess, step = _read_detector_processor(processor, "Yolos"), _YOLOS_SIZE_MULTIPLE
    processor.reject_keys(["pad_size"], "is not supported for YOLOS, which would see the padding")
    if not preprocess.shortest_side:
        return preprocess
    # An image's sides are rounded down.
    sides = preprocess.shortest_side, preprocess.longest_side
    short_side, side = (max(1, length // step) * step for length in sides)
    buckets = _create_buckets((short_side,) * 2, side, step, (4 / 3, 16 / 9), (3 / 2,))
    return replace(preprocess, width=side, height=side, size_multiple=step, buckets=buckets)


def _read_detector_processor(processor: Table, class_name: str) -> Preprocess:
    _check_detector_processor(processor, class_name)
    return apply_pixel_settings(_read_detector_geometry(processor), processor, _DETR)


def _check_detector_processor(processor: Table, class_name: str) -> None:
    read_class_name(processor, [class_name])
    processor.read_value("do_resize", Literal[True], True)
    processor.read_value("do_center_crop", Literal[False], False)


def _read_detector_geometry(processor: Table) -> Preprocess:
    """The input fits a resized image of either orientation."""
    if not isinstance(processor.get("size", {}), dict):
        shortest = processor.read_value("size", Side)
        longest = processor.read_value("max_size", Side, 1333)
    else:
        size = processor.read_table("size", {"shortest_edge": 800, "longest_edge": 1333})
        if set(size) == {"height", "width"}:
            width, height = (size.read_value(key, Side) for key in ("width", "height"))
            return Preprocess(width=width, height=height)
        if set(size) == _BOUNDS_KEYS:
            processor.reject_keys(["pad_size"], "cannot be combined with max_height and max_width")
            width, height = _read_bounds(size)
            return replace(_create_canvas(width, height), resize_width=width, resize_height=height)
        if set(size) != {"shortest_edge", "longest_edge"}:
            keys = "shortest_edge and longest_edge, max_height and max_width, or height and width"
            raise processor.create_value_error("size", f"a table of {keys}")
        shortest = size.read_value("shortest_edge", Side)
        longest = size.read_value("longest_edge", Side)
    return replace(_create_canvas(longest, longest), shortest_side=shortest, longest_side=longest)


def _read_bounds(size: Table) -> Size:
    return size.read_value("max_width", Side), size.read_value("max_height", Side)


def _create_canvas(width: int, height: int) -> Preprocess:
    """Rounds the sides up to even numbers, which the space-to-depth rewrite needs."""
    return Preprocess(width=width + width % 2, height=height + height % 2, fit="pad")


def read_rt_detr_processor(processor: Table, config: Table) -> Preprocess:
    """These networks ignore the mask, so every image must reach one size in the library too."""
    _check_detector_processor(processor, "RTDetr")
    config.read_value("use_focal_loss", Literal[True], True)
    size = processor.read_table("size", {"height": 640, "width": 640})
    is_padded = processor.read_value("do_pad", bool, False) and "pad_size" in processor
    if set(size) == {"height", "width"}:
        geometry = _read_detector_geometry(Table({"size": size}, processor.prefix))
        check_padding(processor, geometry)
    elif set(size) == _BOUNDS_KEYS and is_padded:
        (width, height), canvas = _read_bounds(size), _read_fixed_size(processor, "pad_size", None)
        if width > canvas.width or height > canvas.height:
            raise processor.create_value_error("pad_size", "at least max_height and max_width")
        geometry = Preprocess(
            width=canvas.width,
            height=canvas.height,
            fit="pad",
            resize_width=width,
            resize_height=height,
        )
    else:
        expected = "height and width, or max_height and max_width with do_pad and pad_size"
        raise processor.create_value_error("size", f"a table of {expected}")
    return apply_pixel_settings(geometry, processor, replace(_DETR, normalises=False))


def read_depth_processor(processor: Table, config: Table) -> Preprocess:
    read_class_name(processor, ["DPT"])
    processor.read_value("do_resize", Literal[True], True)
    defaults, patch_size = PROCESSORS["DPT"], config.read_value("patch_size", Side, 14)
    height, width = _read_fixed_size(processor, "size", FixedSize(384, 384))
    step = processor.read_value("ensure_multiple_of", Side, 1)
    keeps_aspect_ratio = processor.read_value("keep_aspect_ratio", bool, False)
    base_size = max(1, round(width / step)) * step, max(1, round(height / step)) * step
    # Every side that an image can get is a multiple of this.
    multiple = step if keeps_aspect_ratio else math.gcd(*base_size)
    if multiple % patch_size:
        reason = f"must be a multiple of patch_size, {patch_size}, for the map to cover the image"
        raise processor.create_error("ensure_multiple_of", reason)
    if processor.read_value("do_pad", bool, False):
        divisor = processor.read_value("size_divisor", Side, 1)
        if multiple % divisor:
            raise processor.create_error("size_divisor", f"must divide {multiple}, or be null")
    geometry = Preprocess(width=base_size[0], height=base_size[1])
    if keeps_aspect_ratio:
        max_side = math.ceil(max(base_size) * _MAX_DEPTH_ASPECT_RATIO / step) * step
        # An image that is smaller than `size` is enlarged until it fits inside it.
        buckets = _create_buckets(base_size, max_side, step, (1, 4 / 3, 16 / 9), (3 / 2,))
        canvas_width, canvas_height = compute_bounding_size(buckets)
        geometry = Preprocess(
            width=canvas_width,
            height=canvas_height,
            fit="pad",
            resize_width=width,
            resize_height=height,
            scale_rule="least_change",
            size_multiple=step,
            buckets=buckets,
        )
    return apply_pixel_settings(geometry, processor, defaults)


def _read_fixed_size(processor: Table, key: str, default: FixedSize | None) -> FixedSize:
    size = read_size(processor, key, default, square=True)
    if isinstance(size, int):
        raise processor.create_error(key, "must have height and width")
    return size


def _create_buckets(
    base_size: Size,
    max_side: int,
    step: int,
    wide_ratios: Sequence[float],
    tall_ratios: Sequence[float],
) -> tuple[Size, ...]:
    """Extends one side of `base_size` by each ratio, and to `max_side`.

    Each bucket costs engines, so the rarer tall images get fewer.
    """

    def extend_side(side: int, ratios: Sequence[float]) -> list[int]:
        return [min(max_side, math.ceil(side * ratio / step) * step) for ratio in ratios]

    width, height = (extend_side(side, [1])[0] for side in base_size)
    wide = [(side, height) for side in (*extend_side(base_size[0], wide_ratios), max_side)]
    tall = [(width, side) for side in (*extend_side(base_size[1], tall_ratios), max_side)]
    return tuple(dict.fromkeys(wide + tall))
