"""Translates a Transformers image processor of one output size into `Preprocess`."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from framelane_server.frames.preprocess import MAX_INPUT_SIDE, Interpolation, Preprocess
from framelane_server.loaders.config_tables import Side
from framelane_server.loaders.model_config import Count, Numbers, Positive, Positives, Table

_PILLOW_FILTERS: dict[int, Interpolation] = {
    0: "nearest",
    1: "lanczos",
    2: "bilinear",
    3: "bicubic",
}
_CLASS_SUFFIX = re.compile(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$")
_CONVNEXT_MIN_STRETCH_SIDE = 384


class FixedSize(NamedTuple):
    height: int
    width: int


_Size = int | FixedSize  # An integer is the shortest edge.
_SidePair = Annotated[tuple[Side, Side], Meta(title=f"two integers from 1 to {MAX_INPUT_SIDE}")]
_SIZE_224 = FixedSize(224, 224)


@dataclass(frozen=True, slots=True, kw_only=True)
class Defaults:
    """A Transformers 5 processor class's defaults for the keys that a file omits."""

    size: _Size = _SIZE_224
    square: bool = True  # Whether a single number in `size` is both sides, or the shorter one.
    crops: bool = False
    crop_size: FixedSize | None = None
    resample: Literal[0, 2, 3] = 3
    normalises: bool = True
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)


IMAGENET = Defaults(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_CROP = Defaults(size=224, square=False, crops=True, crop_size=_SIZE_224)
_IMAGENET_CROP = replace(_CROP, mean=IMAGENET.mean, std=IMAGENET.std)
_CLIP = replace(
    _CROP, mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711)
)
_MOBILENET = replace(_CROP, size=256, resample=2)
PROCESSORS = {
    "Beit": Defaults(crop_size=_SIZE_224),
    "Bit": _CLIP,
    "Blip": Defaults(size=FixedSize(384, 384), mean=_CLIP.mean, std=_CLIP.std),
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": Defaults(size=384, square=False),
    "DeiT": replace(_CROP, size=FixedSize(256, 256), square=True),
    "DINOv3ViT": replace(IMAGENET, resample=2),
    "DPT": Defaults(size=FixedSize(384, 384)),
    "EfficientNet": Defaults(size=FixedSize(346, 346), crop_size=FixedSize(289, 289)),
    "Levit": _IMAGENET_CROP,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": replace(_CROP, crop_size=FixedSize(256, 256)),
    "PoolFormer": _IMAGENET_CROP,
    "PPLCNet": replace(_CROP, resample=2, mean=IMAGENET.mean[::-1], std=IMAGENET.std[::-1]),
    "Pvt": IMAGENET,
    "Segformer": replace(IMAGENET, size=FixedSize(512, 512), resample=2),
    "Siglip": Defaults(square=False),
    "Tipsv2": Defaults(size=FixedSize(448, 448), resample=2, normalises=False),
    "ViT": Defaults(resample=2),
}
# These have no Pillow back end. Their pixels are within one level of Pillow's, but they put an odd
# pixel of padding on the other side.
TORCHVISION_PROCESSORS = "DINOv3ViT", "PPLCNet", "Tipsv2"
# Older files name no class, so it is inferred from `model_type`.
_MODEL_TYPES_BY_PROCESSOR = {
    "Beit": ("beit", "data2vec-vision"),
    "Bit": ("bit", "dinov2", "focalnet", "hiera"),
    "CLIP": ("clip",),
    "ConvNext": ("convnext", "convnextv2", "cvt", "regnet", "resnet"),
    "DeiT": ("deit",),
    "EfficientNet": ("efficientnet",),
    "Levit": ("levit",),
    "MobileNetV1": ("mobilenet_v1",),
    "MobileNetV2": ("mobilenet_v2",),
    "MobileViT": ("mobilevit", "mobilevitv2"),
    "PoolFormer": ("poolformer",),
    "Pvt": ("pvt", "pvt_v2"),
    "Segformer": ("segformer",),
    "Siglip": ("siglip",),
    "ViT": ("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit", "vit_msn"),
}


def read_image_processor(config: Table, model_config: Table) -> Preprocess:
    model_type = model_config.get("model_type")
    matches = (name for name, types in _MODEL_TYPES_BY_PROCESSOR.items() if model_type in types)
    processor = read_class_name(config, PROCESSORS) or next(matches, None)
    if processor is None:
        raise config.create_error("image_processor_type", "is missing")
    defaults = PROCESSORS[processor]
    config.read_value("do_resize", Literal[True], True)
    geometry = _read_geometry(config, processor)
    check_padding(config, geometry)
    if processor in TORCHVISION_PROCESSORS and geometry.needs_pad_value:
        raise config.create_error("crop_size", f"must fit inside the resized image for {processor}")
    if processor == "MobileViT":  # It ignores do_normalize.
        is_bgr = config.read_value("do_flip_channel_order", bool, True)
        return replace(
            geometry,
            interpolation=_read_interpolation(config, defaults),
            channels="bgr" if is_bgr else "rgb",
            scale=_read_rescale_factor(config),
        )
    preprocess = apply_pixel_settings(geometry, config, defaults)
    if processor == "EfficientNet":
        return _apply_efficientnet_keys(preprocess, config)
    if processor == "PPLCNet":  # It reverses the channels after it has normalised them.
        mean, std = preprocess.mean[::-1], preprocess.std[::-1]
        return replace(preprocess, channels="bgr", mean=mean, std=std)
    return preprocess


def apply_pixel_settings(geometry: Preprocess, config: Table, defaults: Defaults) -> Preprocess:
    """Transformers rescales before it normalises, but `mean` and `std` are in pixel units."""
    factor = _read_rescale_factor(config)
    preprocess = replace(geometry, interpolation=_read_interpolation(config, defaults))
    if not config.read_value("do_normalize", bool, defaults.normalises):
        return replace(preprocess, scale=factor)
    mean = config.read_channel_values("image_mean", Numbers, defaults.mean)
    std = config.read_channel_values("image_std", Positives, defaults.std)
    mean, std = (tuple(value / factor for value in values) for values in (mean, std))
    return replace(preprocess, mean=mean, std=std)


def _read_rescale_factor(config: Table) -> float:
    is_rescaled = config.read_value("do_rescale", bool, True)
    return config.read_value("rescale_factor", Positive, 1 / 255) if is_rescaled else 1.0


def _read_interpolation(config: Table, defaults: Defaults) -> Interpolation:
    return _PILLOW_FILTERS[config.read_value("resample", Literal[0, 1, 2, 3], defaults.resample)]


def _apply_efficientnet_keys(preprocess: Preprocess, config: Table) -> Preprocess:
    """`rescale_offset` subtracts 1 after the rescale, and `include_top` divides by std again."""
    mean, std = np.array(preprocess.mean), np.array(preprocess.std)
    is_rescaled = config.read_value("do_rescale", bool, True)
    if is_rescaled and config.read_value("rescale_offset", bool, False):
        mean = mean + 1 / _read_rescale_factor(config)
    if config.read_value("include_top", bool, True):
        std = std * config.read_channel_values(
            "image_std", Positives, PROCESSORS["EfficientNet"].std
        )
    return replace(preprocess, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def divide_by_crop_pct(config: Table, side: int, default: float = 0.875) -> int:
    """Returns `side` divided by `crop_pct`, which means the same to timm. Above 1 it pads."""
    fraction = config.read_value("crop_pct", Positive, default)
    if not 1 <= side / fraction <= MAX_INPUT_SIDE:
        reason = f"must resize a side of {side} to 1 to {MAX_INPUT_SIDE} pixels, and is {fraction}"
        raise config.create_error("crop_pct", reason)
    return int(side / fraction)


def read_class_name(config: Table, supported: Collection[str]) -> str | None:
    """Returns the processor's class name without its suffix, if the file has one."""
    for key in ("image_processor_type", "feature_extractor_type"):
        if key in config:
            name = _CLASS_SUFFIX.sub("", config.read_value(key, str))
            if name not in supported:
                reason = f"is {config[key]}; the supported processors are {', '.join(supported)}"
                raise config.create_error(key, reason)
            return name
    return None


def _read_geometry(config: Table, processor: str) -> Preprocess:
    """Reads the resize and any centre crop, which pads a smaller image with black."""
    defaults = PROCESSORS[processor]
    crop = None
    if config.read_value("do_center_crop", bool, defaults.crops):
        crop_size = read_size(config, "crop_size", defaults.crop_size, square=True)
        if isinstance(crop_size, int):
            raise config.create_error("crop_size", "must have height and width")
        crop = crop_size
    if processor == "ConvNext":
        return _read_convnext(config, crop)
    if processor == "PPLCNet":
        return _read_pplcnet(config, crop)
    size = _read_resize_size(config, processor)
    if processor in ("DPT", "Segformer") and not isinstance(size, int):
        crop = None  # These classes ignore do_center_crop.
    return _build_geometry(config, size, crop)


def _read_resize_size(config: Table, processor: str) -> _Size:
    defaults = PROCESSORS[processor]
    square = config.read_value("default_to_square", bool, defaults.square)
    size = read_size(config, "size", defaults.size, square)
    if processor == "CLIP" and config.read_value("use_square_size", bool, False):
        return _SIZE_224  # The class's default, whatever `size` is.
    if processor == "Levit" and isinstance(size, int):
        return int(256 / 224 * size)
    if processor == "PoolFormer":
        sides = [size] if isinstance(size, int) else size
        scaled = [divide_by_crop_pct(config, side, 0.9) for side in sides]
        return scaled[0] if len(set(sides)) == 1 else FixedSize(*scaled)
    if processor == "DPT" and not isinstance(size, int):
        config.read_value("keep_aspect_ratio", Literal[False], False)
        multiple = config.read_value("ensure_multiple_of", Count, 1)
        if size.height % multiple or size.width % multiple:
            raise config.create_error("ensure_multiple_of", f"must divide size, {list(size)}")
    return size


def _build_geometry(config: Table, size: _Size, crop: FixedSize | None) -> Preprocess:
    if isinstance(size, int):
        if crop is None:
            raise config.create_error("size", "keeps each image's shape, so it needs a centre crop")
        return Preprocess(width=crop.width, height=crop.height, fit="crop", shortest_side=size)
    if crop is None or crop == size:
        return Preprocess(width=size.width, height=size.height)
    return Preprocess(
        width=crop.width, height=crop.height, resize_width=size.width, resize_height=size.height
    )


def _read_convnext(config: Table, crop: FixedSize | None) -> Preprocess:
    side = read_size(config, "size", PROCESSORS["ConvNext"].size, square=False)
    if not isinstance(side, int):
        raise config.create_error("size", "must have shortest_edge for ConvNext")
    if side >= _CONVNEXT_MIN_STRETCH_SIDE:
        return _build_geometry(config, FixedSize(side, side), crop)
    # The class first crops to `side`. Two crops equal one only if the second has equal margins.
    crop = crop or FixedSize(side, side)
    if any(length > side or (side - length) % 2 for length in crop):
        raise config.create_error("crop_size", f"must be {side}, or smaller by an even number")
    return _build_geometry(config, divide_by_crop_pct(config, side), crop)


def _read_pplcnet(config: Table, crop: FixedSize | None) -> Preprocess:
    """PP-LCNet rounds the longer side to the nearest pixel; other classes round it down."""
    config.read_value("size_divisor", Literal[1], 1)
    side = config.read_value("resize_short", Side, 256)
    geometry = _build_geometry(config, side, crop)
    return replace(geometry, shortest_side=0, resize_width=side, resize_height=side)


def check_padding(config: Table, geometry: Preprocess) -> None:
    """`do_pad` alone pads to the largest image of a batch, and all images have one size."""
    if not config.read_value("do_pad", bool, False):
        return
    size = FixedSize(geometry.height, geometry.width)
    if read_size(config, "pad_size", size, square=True) != size:
        raise config.create_error("pad_size", f"must equal the input size, {list(size)}")
    divisor = config.read_value("size_divisor", Count, 1)
    if size.height % divisor or size.width % divisor:
        raise config.create_error("size_divisor", f"must divide the input size, {list(size)}")


def read_size(config: Table, key: str, default: _Size | None, square: bool) -> _Size:
    if key not in config and default is not None:
        return default
    value = config.get(key)
    if isinstance(value, list):
        return FixedSize(*config.read_value(key, _SidePair))
    if not isinstance(value, dict):
        side = config.read_value(key, Side)
        return FixedSize(side, side) if square else side
    sizes = config.read_table(key)
    if set(sizes) == {"shortest_edge"}:
        return sizes.read_value("shortest_edge", Side)
    if set(sizes) == {"height", "width"}:
        return FixedSize(sizes.read_value("height", Side), sizes.read_value("width", Side))
    raise config.create_value_error(key, "a table of shortest_edge, or of height and width")
