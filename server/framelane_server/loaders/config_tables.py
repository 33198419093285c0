"""Reads `[preprocess]` and `[build]` in `model.toml`, and checks them against the network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from framelane_server.common.errors import InvalidInputError
from framelane_server.common.tensors import TensorSpec, format_tensor_specs
from framelane_server.frames import preprocess as options
from framelane_server.frames.preprocess import MAX_INPUT_SIDE, Preprocess
from framelane_server.loaders.model_config import Counts, Number, Numbers, Positives, Table
from framelane_server.model import BuildSettings, ShapeRange

Side = Annotated[int, Meta(ge=1, le=MAX_INPUT_SIDE)]
_Pixel = Annotated[float, Meta(ge=0, le=255)]
_Pixels = Annotated[
    _Pixel | tuple[_Pixel, ...], Meta(title="from 0 to 255, or a list of such numbers")
]
# A mean can be outside 0 to 255 when it includes an offset, such as a `rescale_offset`.
_Mean = Annotated[float, Meta(ge=-65535, le=65535)]
_Means = Annotated[
    _Mean | tuple[_Mean, ...], Meta(title="from -65535 to 65535, or a list of such numbers")
]
_Sizes = Annotated[
    tuple[tuple[Side, Side], ...],
    Meta(max_length=16, title="a list of up to 16 [width, height] pairs"),
]

_FITS_BY_KEY = {
    "shortest_side": ("crop", "pad"),
    "longest_side": ("pad",),
    "scale_rule": ("pad",),
    "size_multiple": ("pad",),
    "buckets": ("pad",),
    "crop_rounding": ("crop", "stretch"),
    "anchor": ("letterbox",),
    "pad_value": ("letterbox", "crop", "stretch"),
}
_RESIZE_KEYS = "resize_width", "resize_height"
_SIDE_KEYS = "shortest_side", "longest_side"
_PAD_KEYS = "scale_rule", "size_multiple", "buckets"
_RUNTIME_KEYS = {"persistent_cache_mib", "memory_budget_mib", "debug_sync", "nvtx"}
_MAX_MIB = 1 << 30
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class PreprocessTable:
    """These defaults belong to the file format, and must not follow those of `Preprocess`."""

    fit: options.Fit
    """How the image is resized to the input."""
    mean: _Means | None = None
    """Required. One number, or one for each channel in the order of `channels`."""
    std: Positives | None = None
    """Required. One number, or one for each channel in the order of `channels`."""
    mean_image: str | None = None
    """Replaces `mean`: a `.npy` file of shape `(height, width, channels)`, from 0 to 255."""
    scale: Number = 1.0
    """A factor on the result. It must not be 0."""
    shortest_side: Side | None = None
    """For `"crop"` and `"pad"`, which need it or `resize_width`: the resized shorter side."""
    longest_side: Side | None = None
    """For `"pad"`, which needs it or `resize_width`: the limit on the resized longer side."""
    resize_width: Side | None = None
    """With `resize_height`, the size to resize to before cropping or padding."""
    resize_height: Side | None = None
    """See `resize_width`."""
    scale_rule: options.ScaleRule = "inside"
    """For `"pad"` with `resize_width`: whether the image fits inside that size, or, as in DPT,
    matches it on the side that needs the least scaling."""
    size_multiple: Side = 1
    """For `"pad"`: the resized sides are rounded to a multiple of this, which must divide the
    input's. `"least_change"` rounds to the nearest multiple, and the other rules round down."""
    buckets: _Sizes = ()
    """For `"pad"`: the sizes that the network [runs at](models.md#buckets), within `width` and
    `height`. Default: that size alone."""
    crop_rounding: options.Rounding = "down"
    """Transformers rounds a crop's offset down, and torchvision to the nearest pixel."""
    anchor: options.Anchor = "centre"
    """The position of a letterboxed image."""
    pad_value: _Pixels = 0.0
    """The padding: one number, or one for each channel. A crop that pads needs it."""
    interpolation: options.Interpolation = "bilinear"
    """The resampling filter."""
    resizer: options.Resizer = "pillow"
    """The library whose resize is reproduced. Pillow antialiases, and OpenCV does not."""
    white_level: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """The sample value of white in files of more than 8 bits. Default: each file's."""
    background: _Pixels | None = None
    """The grey value or `[R, G, B]` that images with alpha are composited over."""
    channels: options.Channels | None = None
    """The channel order. Default: `"rgb"`, or `"grey"` for one channel."""
    width: Side | None = None
    """The input width. Required if it is dynamic. Default: the network's."""
    height: Side | None = None
    """The input height. Required if it is dynamic. Default: the network's."""
    layout: options.TensorLayout | None = None
    """Planar is NCHW and interleaved is NHWC. Required if ambiguous. Default: the network's."""
    dtype: options.InputType | None = None
    """The input type. Default: the network's."""


@dataclass(frozen=True, kw_only=True)
class BuildTable:
    profiles: Annotated[tuple[dict[str, Any], ...], Meta(title="a list of tables")] = ()
    """For tensors. Each has the `least`, `usual` and `most` shape of every dynamic input."""
    workspace_mib: Annotated[int, Meta(ge=0, le=_MAX_MIB)] | None = None
    """The limit on scratch memory. Default: TensorRT's."""
    optimisation_level: Annotated[int, Meta(ge=0, le=5)] | None = None
    """How widely the builder searches for tactics. Default: TensorRT's."""
    timing_iterations: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """The number of timings of a kernel that are averaged. Default: TensorRT's."""
    timing_cache: bool | None = None
    """Whether timings are cached between builds. Default: `true`."""
    aux_streams: Annotated[int, Meta(ge=0, le=64)] | None = None
    """The limit on auxiliary streams. Default: TensorRT's."""
    persistent_cache_mib: Annotated[int, Meta(ge=0, le=_MAX_MIB)] | None = None
    """The L2 cache that activations may occupy. Default: TensorRT's."""
    memory_budget_mib: Annotated[int, Meta(ge=1, le=_MAX_MIB)] | None = None
    """The limit on all the memory that TensorRT allocates for the model."""
    debug_sync: bool = False
    """Synchronises after each run, so that errors are reported where they occur."""
    nvtx: bool = False
    """Marks ranges for Nsight."""


def read_preprocess(table: Table, image: TensorSpec, directory: Path) -> Preprocess:
    """Reads `[preprocess]` for the network input `image`. `mean_image` is in `directory`."""
    config = table.read_dataclass(PreprocessTable)
    _check_key_combination(table, config.fit)
    values = vars(config) | _resolve_input_format(table, config, image)
    channel_count = 1 if values["channels"] == "grey" else 3
    for key in sorted(table.keys() & {"mean", "std", "pad_value", "background"}):
        count = 3 if key == "background" else channel_count
        numbers = table.read_channel_values(key, Numbers, count=count)
        values[key] = numbers[0] if key == "pad_value" and len(numbers) == 1 else numbers
    if "mean_image" in table:
        shape = values["height"], values["width"], channel_count
        values["mean_image"] = _read_mean_image(table, directory, shape)
    preprocess = Preprocess(**{key: value for key, value in values.items() if value is not None})
    _check_geometry(table, preprocess)
    _check_normalisation(table, preprocess)
    return preprocess


def list_unused_keys(preprocess: Preprocess) -> set[str]:
    """Returns the geometry keys that have no effect on `preprocess`."""
    keys = {key for key, fits in _FITS_BY_KEY.items() if preprocess.fit not in fits}
    keys.update(_SIDE_KEYS if preprocess.resize_width else _RESIZE_KEYS)
    if preprocess.fit == "stretch" and not preprocess.resize_width:
        keys.add("crop_rounding")
    keys.update(
        key for key in _PAD_KEYS if getattr(preprocess, key) == getattr(PreprocessTable, key)
    )
    if not preprocess.needs_pad_value:
        keys.add("pad_value")
    return keys


def _check_key_combination(table: Table, fit: str) -> None:
    for key, fits in _FITS_BY_KEY.items():
        if fit not in fits:
            table.reject_keys([key], f"applies when fit is {' or '.join(fits)}, and fit is {fit}")
    has_resize_size = any(key in table for key in _RESIZE_KEYS)
    if has_resize_size:
        table.reject_keys(_SIDE_KEYS, "cannot be combined with resize_width and resize_height")
    elif fit == "stretch":
        reason = "needs resize_width and resize_height when fit is stretch"
        table.reject_keys(("crop_rounding", "pad_value"), reason)
    if not has_resize_size:
        table.reject_keys(["scale_rule"], "needs resize_width and resize_height")
    if "mean_image" in table:
        table.reject_keys(["buckets"], "cannot be combined with mean_image")
    side_keys = [key for key in _SIDE_KEYS if fit in _FITS_BY_KEY[key]]
    for key in _RESIZE_KEYS if has_resize_size else side_keys:
        table.read_value(key, Side)  # Required.
    if "mean" in table:
        table.reject_keys(["mean_image"], "replaces mean: set only one of them")
    for key in ("std",) if "mean_image" in table else ("mean", "std"):
        if key not in table:
            reason = "is missing: set the model's own, or mean = 0 and std = 1 for raw pixels"
            raise table.create_error(key, reason)


def _resolve_input_format(
    table: Table, config: PreprocessTable, image: TensorSpec
) -> dict[str, Any]:
    """Completes `config` from the network input `image`, and checks that they agree."""
    description = format_tensor_specs(image)
    # The channel count, height and width that each layout implies.
    sizes = {"planar": image.shape[1:], "interleaved": (image.shape[3], *image.shape[1:3])}
    possible = [layout for layout, size in sizes.items() if size[0] in (1, 3, -1)]
    likely = [layout for layout in possible if sizes[layout][0] != -1] or possible
    if not possible:
        raise table.create_error("layout", f"finds no axis of 1 or 3 channels in {description}")
    if not config.layout and len(likely) > 1:
        raise table.create_error("layout", f"must be set: {description} is ambiguous")
    layout = config.layout or likely[0]
    channel_count, height, width = sizes[layout]
    values = {
        "layout": layout,
        "channels": config.channels or ("grey" if channel_count == 1 else "rgb"),
        "dtype": config.dtype or image.dtype,
        "width": config.width or width,
        "height": config.height or height,
    }
    for key, is_consistent in (
        ("layout", layout in possible),
        ("channels", channel_count in (-1, 1 if values["channels"] == "grey" else 3)),
        ("dtype", image.dtype == values["dtype"]),
        ("width", width in (-1, values["width"])),
        ("height", height in (-1, values["height"])),
    ):
        if values[key] == -1:
            raise table.create_error(key, f"must be set: it is dynamic in {description}")
        if not is_consistent:
            reason = f"contradicts the network's input, {description}: it is {values[key]}"
            raise table.create_error(key, reason)
    return values


def _read_mean_image(table: Table, directory: Path, shape: tuple[int, ...]) -> NDArray[np.float32]:
    try:
        # This reads only .npy, never a pickle, and lets the shape be checked before the data.
        array = np.lib.format.open_memmap(table.read_path("mean_image", directory), mode="r")
    except ValueError as error:
        raise table.create_error("mean_image", f"is not a .npy file of numbers: {error}") from error
    if array.shape != shape or array.dtype.kind not in "fiu":
        raise table.create_error(
            "mean_image",
            f"must be numbers of shape (height, width, channels), {shape}, "
            f"not {array.dtype} of shape {array.shape}",
        )
    if not np.all((array >= 0) & (array <= 255)):
        raise table.create_error("mean_image", "must be from 0 to 255")
    return np.array(array, dtype=np.float32, order="C")


def _check_geometry(table: Table, preprocess: Preprocess) -> None:
    width, height = preprocess.width, preprocess.height
    if preprocess.fit == "pad":
        if preprocess.resize_width > width or preprocess.resize_height > height:
            reason = f"and resize_height must be at most {width} and {height} when fit is pad"
            raise table.create_error("resize_width", reason)
        if preprocess.longest_side < preprocess.shortest_side:
            raise table.create_value_error("longest_side", "at least shortest_side")
        sizes = preprocess.input_sizes
        if len(set(sizes)) < len(sizes) or any(w > width or h > height for w, h in sizes):
            raise table.create_value_error("buckets", f"distinct sizes within {width}x{height}")
        if any(side % preprocess.size_multiple for size in sizes for side in size):
            raise table.create_value_error("size_multiple", "a divisor of the input's sides")
    elif preprocess.needs_pad_value and preprocess.fit != "letterbox" and "pad_value" not in table:
        minimums = {
            "shortest_side": max(width, height),
            "resize_width": width,
            "resize_height": height,
        }
        key = next(key for key in minimums if key in table and table[key] < minimums[key])
        expected = f"at least {minimums[key]} to cover the crop, unless pad_value is set"
        raise table.create_value_error(key, expected)


def _check_normalisation(table: Table, preprocess: Preprocess) -> None:
    key, means = "mean" if "mean" in table else "mean_image", preprocess.get_means()
    if preprocess.scale == 0:
        raise table.create_error("scale", "must not be 0")
    if 0 < means.max() < 1 and means.min() >= 0 and max(preprocess.std) <= 1:
        raise table.create_error(
            key,
            "and std look meant for pixels from 0 to 1, as in torchvision, but pixels here range "
            "from 0 to 255: multiply both by 255",
        )
    if preprocess.dtype == "uint8" and (means.any() or np.any(preprocess.compute_gains() != 1)):
        raise table.create_error(key, "must be 0, and std and scale 1, for a uint8 input")


def read_constant_inputs(table: Table, inputs: Sequence[TensorSpec]) -> dict[str, NDArray[Any]]:
    specs = {spec.name: spec for spec in inputs}
    table.check_keys(specs, "an input")
    constants = {}
    for name, value in table.items():
        try:
            constants[name] = array = np.array(value, specs[name].dtype)
            specs[name].validate_input(array.dtype.name, array.shape)
            is_valid = np.allclose(array, value, rtol=1e-3)  # An integer input takes no fraction.
        except (InvalidInputError, OverflowError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise table.create_value_error(name, f"a value for {format_tensor_specs(specs[name])}")
    return constants


def read_build_settings(table: Table, inputs: Sequence[TensorSpec], is_plan: bool) -> BuildSettings:
    config = table.read_dataclass(BuildTable)
    if is_plan:
        keys = sorted(table.keys() - _RUNTIME_KEYS)
        table.reject_keys(keys, "cannot change a plan that is already built")
    profiles = tuple(
        _read_profile(Table(profile, f"{table.prefix}profiles[{index}]."), inputs)
        for index, profile in enumerate(config.profiles)
    )
    return replace(BuildSettings(**vars(config)), profiles=profiles)


def _read_profile(table: Table, inputs: Sequence[TensorSpec]) -> dict[str, ShapeRange]:
    table.check_keys([spec.name for spec in inputs], "an input")
    specs = [spec for spec in inputs if spec.name in table or -1 in spec.shape]
    return {spec.name: _read_shape_range(table.read_table(spec.name), spec) for spec in specs}


def _read_shape_range(table: Table, spec: TensorSpec) -> ShapeRange:
    table.check_keys(ShapeRange._fields)
    shapes = {key: table.read_value(key, Counts) for key in ShapeRange._fields}
    for key, shape in shapes.items():
        if len(shape) != len(spec.shape) or any(
            fixed not in (-1, size) or size > _MAX_INT32
            for fixed, size in zip(spec.shape, shape, strict=True)
        ):
            reason = f"is {list(shape)}, which does not fit {format_tensor_specs(spec)}"
            raise table.create_error(key, reason)
    if any(list(sizes) != sorted(sizes) for sizes in zip(*shapes.values(), strict=True)):
        raise table.create_value_error("usual", "between least and most in every dimension")
    return ShapeRange(**shapes)
