"""Reads a timm checkpoint's labels, and translates its data config into `Preprocess`."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from framelane_server.frames.preprocess import Interpolation, Preprocess
from framelane_server.loaders.huggingface.processors import IMAGENET, divide_by_crop_pct
from framelane_server.loaders.model_config import Counts, Numbers, Positives, Table

_ClassCount = Annotated[int, Meta(ge=0, title="a non-negative integer")]


def read_timm_class_count(config: Table) -> int:
    """Returns 0 for a model with no classifier."""
    settings = config if "num_classes" in config else _get_pretrained_cfg(config)
    return settings.read_value("num_classes", _ClassCount, 1000)


def read_timm_labels(config: Table) -> tuple[str, ...]:
    """Returns each class's description, or else its name. Empty if the file has neither."""
    indices = range(read_timm_class_count(config))
    for settings in (config, _get_pretrained_cfg(config)):
        for key in ("label_names", "labels"):
            if (names := settings.get(key)) is None:
                continue
            if isinstance(names, dict):
                names = [names.get(str(index), index) for index in indices]
            if not isinstance(names, list) or len(names) != len(indices):
                raise settings.create_error(key, f"must list {len(indices)} class names")
            descriptions = settings.read_table("label_descriptions", {})
            return tuple(str(descriptions.get(name, name)) for name in map(str, names))
    return ()


def read_timm_transform(config: Table) -> Preprocess:
    """Reproduces `timm.data.create_transform` for the model's data config, with its defaults."""
    settings = _get_pretrained_cfg(config)
    mean = settings.read_channel_values("mean", Numbers, IMAGENET.mean)
    std = settings.read_channel_values("std", Positives, IMAGENET.std)
    return replace(
        _read_timm_geometry(settings, *_read_timm_input_size(config, settings), mean),
        interpolation=settings.read_value("interpolation", Interpolation, "bicubic"),
        mean=tuple(255 * value for value in mean),
        std=tuple(255 * value for value in std),
    )


def _get_pretrained_cfg(config: Table) -> Table:
    # Older files have every key at the top level.
    return config.read_table("pretrained_cfg") if "pretrained_cfg" in config else config


def _read_timm_input_size(config: Table, settings: Table) -> tuple[int, int]:
    size = settings.read_value("input_size", Counts, (3, 224, 224))
    if len(size) != 3 or size[0] != 3:
        raise settings.create_value_error("input_size", "[3, height, width]")
    arguments = config.read_table("model_args", {})
    # timm's versions differ in whether these override input_size.
    arguments.read_value("in_chans", Literal[3], 3)
    if arguments.get("img_size", size[1]) not in (size[1], list(size[1:])):
        raise arguments.create_value_error("img_size", f"that of input_size, {list(size[1:])}")
    return size[1], size[2]


def _read_timm_geometry(
    settings: Table, height: int, width: int, mean: tuple[float, ...]
) -> Preprocess:
    resize_width, resize_height = (divide_by_crop_pct(settings, n) for n in (width, height))
    mode = settings.read_value("crop_mode", Literal["center", "squash", "border"], "center")
    geometry = Preprocess(width=width, height=height)
    if mode == "squash" and (resize_width, resize_height) == (width, height):
        return geometry
    if mode == "center" and resize_width == resize_height:
        return replace(geometry, fit="crop", shortest_side=resize_width, crop_rounding="nearest")
    geometry = replace(geometry, resize_width=resize_width, resize_height=resize_height)
    if mode == "border":
        fill = tuple(float(round(255 * value)) for value in mean)
        return replace(geometry, fit="letterbox", pad_value=fill)
    return replace(geometry, fit="crop" if mode == "center" else "stretch", crop_rounding="nearest")
