"""Validates configuration values, and checks the generated reference of `model.toml`."""

import dataclasses
import math
from typing import Literal

import pytest

from framelane_server.common.errors import ModelError
from framelane_server.frames.preprocess import Preprocess
from framelane_server.loaders.config_tables import BuildTable, PreprocessTable
from framelane_server.loaders.model_config import Count, ModelToml, Number, Table
from framelane_server.loaders.triton_config import select_served_versions
from framelane_server.model import BuildSettings
from framelane_server.tasks import TASKS
from scripts.config_reference import PAGE_PATH, render_page


def test_the_reference_page_is_up_to_date():
    assert PAGE_PATH.read_text("utf-8") == render_page(), "run python -m scripts.config_reference"


@pytest.mark.parametrize(
    "settings", [Preprocess, BuildSettings, *(task.config_type for task in TASKS.values())]
)
def test_every_setting_is_documented(settings):
    text = PAGE_PATH.read_text("utf-8")
    assert [f.name for f in dataclasses.fields(settings) if f"| `{f.name}` |" not in text] == []


@pytest.mark.parametrize(
    ("value_type", "value", "message"),
    [
        (Count, True, "a positive integer, not true"),
        (Count, 2.0, "a positive integer, not 2.0"),
        (Count, "2", 'a positive integer, not "2"'),
        (Number, math.nan, "a finite number, not NaN"),
        (Number, math.inf, "a finite number, not Infinity"),
        (Number, 10**400, f"a finite number, not {10**400}"),
        (bool, 1, "true or false, not 1"),
        (Literal[1], True, "1, not true"),
        (Literal["a", "b"], "\ud800", '"a" or "b", not "\ud800"'),
    ],
    ids=range(9),
)
def test_values_are_not_coerced(value_type, value, message):
    with pytest.raises(ModelError) as raised:
        Table({"key": value}, "file: ").read_value("key", value_type)
    assert str(raised.value) == f"file: key must be {message}"


@pytest.mark.parametrize(
    "config_type",
    [ModelToml, PreprocessTable, BuildTable, *(task.config_type for task in TASKS.values())],
)
def test_every_key_reports_a_value_of_the_wrong_type(config_type):
    required = {"format": 1, "fit": "crop", "layout": "yolov8", "activation": "softmax"}
    required["logit_scale"] = 100
    fields = dataclasses.fields(config_type)
    values = {f.name: required[f.name] for f in fields if f.default is dataclasses.MISSING}
    for field in fields:
        with pytest.raises(ModelError, match=rf"^{field.name} must be .+, not \[\[\]\]$"):
            Table(values | {field.name: [[]]}, "").read_dataclass(config_type)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [("max_overlap", 1.5, "from 0 to 1"), ("max_detections", 1001, "an integer from 1 to 1000")],
)
def test_a_task_s_limits_are_enforced(key, value, expected):
    with pytest.raises(ModelError, match=f"^{key} must be {expected}, not {value}$"):
        Table({"layout": "yolov8", key: value}, "").read_dataclass(TASKS["detection"].config_type)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "format is missing"), ('format = 1\nversion = "all"', "the nearest is versions")],
)
def test_an_invalid_file_does_not_select_the_default_version_policy(tmp_path, text, message):
    (tmp_path / "model.toml").write_text(text)
    with pytest.raises(ModelError, match=message):
        select_served_versions(tmp_path, {1, 2})
