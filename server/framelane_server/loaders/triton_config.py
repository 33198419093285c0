"""Reads `config.pbtxt` and version policies. Has no slow imports, for the supervisor."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path

from google.protobuf import text_format

from framelane_proto.inference.model_config_pb2 import DESCRIPTOR, ModelConfig
from framelane_server.common.errors import ModelError
from framelane_server.loaders.model_config import (
    SETTINGS_FILE,
    ModelToml,
    VersionPolicy,
    find_nearest_name,
    read_model_toml,
    read_text,
)

TRITON_CONFIG_FILE = "config.pbtxt"

_UNKNOWN_FIELD_PATTERN = re.compile(r'(\d+):\d+ : .*type "(.+)" has no field named "(.+)"')


def read_triton_config(path: Path) -> ModelConfig:
    text = read_text(path)
    if not text.strip():  # An interrupted write must not reset the model to the default settings.
        raise ModelError(
            f"{path.name} is empty. To infer every setting from the network, write "
            'backend: "onnxruntime" or backend: "tensorrt" in it'
        )
    try:
        return text_format.Parse(text, ModelConfig())
    except (text_format.ParseError, RecursionError, ValueError) as error:
        if match := _UNKNOWN_FIELD_PATTERN.match(str(error)):
            line, message_type, key = match.groups()
            if names := DESCRIPTOR.pool.FindMessageTypeByName(message_type).fields_by_name:
                raise ModelError(
                    f"{path.name}, line {line}: {key} is not a setting; "
                    f"the nearest is {find_nearest_name(key, list(names))}"
                ) from error
        raise ModelError(f"{path.name} cannot be read: {str(error)[:300]}") from error


def select_served_versions(directory: Path, present: Collection[int]) -> list[int]:
    """Applies a model's version policy to the versions in `present`, and sorts the result."""
    try:
        policy = _read_version_policy(directory)
    except OSError as error:
        raise ModelError(str(error)) from error
    if isinstance(policy, tuple):
        return sorted(version for version in present if version in policy)
    return sorted(present) if policy == "all" else sorted(present)[-policy:]


def _read_version_policy(directory: Path) -> VersionPolicy:
    if (directory / SETTINGS_FILE).exists():
        table = read_model_toml(directory / SETTINGS_FILE)
        # Tables are checked at load time: the task names are not available without NumPy.
        table_keys = [key for key, value in table.items() if isinstance(value, dict)]
        table.check_keys([*(field.name for field in fields(ModelToml)), "steps", *table_keys])
        return table.read_value("versions", VersionPolicy, ModelToml.versions)
    if not (directory / TRITON_CONFIG_FILE).exists():
        return 1
    policy = read_triton_config(directory / TRITON_CONFIG_FILE).version_policy
    if policy.HasField("specific"):
        return tuple(policy.specific.versions)
    return "all" if policy.HasField("all") else policy.latest.num_versions or 1
