"""Reads and validates a model's configuration. Has no slow imports, for the supervisor."""

from __future__ import annotations

import codecs
import difflib
import json
import sys
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from msgspec import Meta, convert, inspect

from framelane_server.common.errors import ModelError

if TYPE_CHECKING:
    from typing_extensions import TypeForm

SETTINGS_FILE = "model.toml"
FORMAT_VERSION = 1
MAX_BATCH_SIZE = 65536
MAX_LANES = 256
MAX_QUEUE_DELAY_MS = 60_000

# A `title` describes its type in error messages and in the reference page.
Count = Annotated[int, Meta(ge=1, title="a positive integer")]
Counts = Annotated[tuple[Count, ...], Meta(min_length=1, title="a list of positive integers")]
Names = Annotated[tuple[str, ...], Meta(min_length=1, title="a list of strings")]
Number = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Numbers = Annotated[Number | tuple[Number, ...], Meta(title="a finite number, or a list of them")]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max, title="above 0")]
Positives = Annotated[
    Positive | tuple[Positive, ...], Meta(title="above 0, or a list of such numbers")
]
VersionPolicy = Literal["all"] | Count | Counts
_TYPE_DESCRIPTIONS = {
    inspect.BoolType: "true or false",
    inspect.DictType: "a table",
    inspect.FloatType: "a finite number",
    inspect.StrType: "a string",
}


@dataclass(frozen=True, kw_only=True)
class ModelToml:
    """The top-level keys of `model.toml`. `scripts/config_reference.py` prints their docstrings."""

    format: Literal[1]
    """The version of this file format. A newer one is rejected."""
    task: str = "classification"
    """Each other task has a table below. `"tensors"` returns the network's own tensors, and takes
    images only if there is a `[preprocess]` table."""
    labels: str | None = None
    """A file with one line for each class. Required for detection. Default: the class indices."""
    outputs: Names = ()
    """The network outputs to use. A graph does not compute the others. Default: all."""
    precision: Literal["auto", "fp16", "fp32", "int8"] | None = None
    """On a GPU, `"auto"` is FP16 if that passes verification, and `"fp16"` fails if not. `"fp32"`
    runs the graph unchanged, as the CPU does for all three. `"int8"` runs `model.int8.onnx`, which
    `framelane build` writes. Not for a plan. Default: `"auto"`, or `"fp32"` for tensors."""
    batch_sizes: Counts = ()
    """The batch sizes to prepare, up to 65,536. Default: the back end's."""
    lanes: Annotated[int, Meta(ge=1, le=MAX_LANES)] | None = None
    """The number of batches that can be in flight. Default: the back end's."""
    queue_delay_ms: Annotated[float, Meta(ge=0, le=MAX_QUEUE_DELAY_MS)] = 0
    """How long a partial batch may wait for more requests."""
    versions: VersionPolicy = 1
    """The numbered versions to serve: all, that many of the latest, or those listed."""
    tile_size: Annotated[int, Meta(ge=0, le=65535)] = 0
    """For detection and segmentation: the default for a request's `tile_size`. 0 is no tiling."""
    tile_overlap: Annotated[float, Meta(ge=0, le=0.9)] | None = None
    """The default for a request's `tile_overlap`. Default: `0.2`."""
    max_batch_size: Annotated[int, Meta(ge=0, le=MAX_BATCH_SIZE)] = 0
    """For tensors. Above 0, every tensor's first dimension is a batch of independent rows: a
    request may have this many, requests share batches, and `batch_sizes` must end at it."""


class Table(dict[str, Any]):
    """A TOML table or JSON object. Errors name a key by its path, which starts with `prefix`."""

    def __init__(self, values: Mapping[str, object], prefix: str) -> None:
        super().__init__(values)
        self.prefix = prefix

    def create_error(self, key: str, reason: str) -> ModelError:
        return ModelError(f"{self.prefix}{key} {reason}")

    def create_value_error(self, key: str, expected: str) -> ModelError:
        return self.create_error(key, f"must be {expected}, not {format_value(self[key])}")

    def check_keys(self, names: Collection[str], noun: str = "a setting") -> None:
        for key in self:
            if key not in names:
                nearest = find_nearest_name(key, names)
                raise self.create_error(key, f"is not {noun}; the nearest is {nearest}")

    def reject_keys(self, keys: Collection[str], reason: str) -> None:
        for key in keys:
            if key in self:
                raise self.create_error(key, reason)

    def read_value[T](self, key: str, value_type: TypeForm[T], default: T | None = None) -> T:
        """Validates a value strictly. A key with no `default` is required."""
        if key in self:
            try:
                value: T = convert(self[key], value_type)
            except ValueError as error:
                raise self.create_value_error(key, describe_type(value_type)) from error
            return value
        if default is None:
            choices = getattr(inspect.type_info(value_type), "values", ())  # A Literal has them.
            hint = f": choose from {', '.join(map(str, choices))}" if choices else ""
            raise self.create_error(key, f"is missing{hint}")
        return default

    def read_dataclass[T](self, config_type: type[T], other_keys: Collection[str] = ()) -> T:
        """Reads each field from the key of its name. The caller reads `other_keys` itself."""
        types = get_type_hints(config_type, include_extras=True)
        self.check_keys([*types, *other_keys])
        keys = [key for key in types if key in self or not hasattr(config_type, key)]
        return config_type(**{key: self.read_value(key, types[key]) for key in keys})

    def read_table(self, key: str, default: dict[str, Any] | None = None) -> Table:
        return Table(self.read_value(key, dict[str, Any], default), f"{self.prefix}{key}.")

    def read_path(self, key: str, directory: Path) -> Path:
        """Resolves a file name, which must be inside `directory` so that it can be moved."""
        name = Path(self.read_value(key, str))
        if name.is_absolute() or ".." in name.parts:
            raise self.create_value_error(key, "a path inside the model directory")
        if not (directory / name).is_file():
            raise self.create_error(key, f"names {name}, which is missing")
        return directory / name

    def read_channel_values(
        self, key: str, value_type: TypeForm[Numbers], default: Numbers = (), count: int = 3
    ) -> tuple[float, ...]:
        """Reads one number, or one for each of `count` channels."""
        value = self.read_value(key, value_type, default)
        values = value if isinstance(value, tuple) else (value,)
        if len(values) not in (1, count):
            raise self.create_value_error(key, f"a finite number or a list of {count}")
        return values


def describe_type(annotation: object) -> str:
    """Describes the valid values of a type, to complete the phrase "must be"."""
    info = annotation if isinstance(annotation, inspect.Type) else inspect.type_info(annotation)
    match info:
        case inspect.Metadata(type=inner, extra_json_schema=schema):
            return (schema or {}).get("title") or describe_type(inner)
        case inspect.UnionType(types=types):
            return " or ".join(describe_type(item) for item in types if item != inspect.NoneType())
        case inspect.LiteralType(values=values):
            return " or ".join(map(format_value, values))
        case inspect.IntType(ge=minimum, le=maximum):
            return f"an integer from {minimum} to {maximum}"
        case inspect.FloatType(ge=minimum, le=maximum) if maximum != sys.float_info.max:
            return f"from {minimum} to {maximum}"
    return _TYPE_DESCRIPTIONS[type(info)]


def format_value(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)


def find_nearest_name(name: str, names: Collection[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    (nearest,) = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
    return by_lower_case[nearest]


def read_text(path: Path) -> str:
    """Reads UTF-8, with or without a byte-order mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        is_utf16 = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        reason = "it is UTF-16" if is_utf16 else error
        raise ModelError(f"{path.name} is not UTF-8: {reason}") from error
    if "\0" in text:
        raise ModelError(f"{path.name} is not UTF-8 text: it contains null bytes, as UTF-16 does")
    return text


def read_labels(path: Path) -> tuple[str, ...]:
    """Reads one label from each line, ignoring trailing blank lines."""
    text = read_text(path).rstrip()
    return tuple(line.strip() for line in text.split("\n")) if text else ()


def read_model_toml(path: Path) -> Table:
    """Parses the file and checks `format` first, because a newer one may have unknown keys."""
    try:
        table = Table(tomllib.loads(read_text(path)), f"{path.name}: ")
    except (RecursionError, ValueError) as error:
        raise ModelError(f"{path.name} is not valid TOML: {error}") from error
    if (version := table.read_value("format", Count, FORMAT_VERSION)) > FORMAT_VERSION:
        reason = f"is {version}, and this version reads up to {FORMAT_VERSION}: upgrade framelane"
        raise table.create_error("format", reason)
    if "format" not in table:
        raise table.create_error("format", f"is missing: start with format = {FORMAT_VERSION}")
    return table
