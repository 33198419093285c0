"""Parses `[NAME=]MODEL` arguments, and serves directories of models."""

import pickle
import subprocess
import sys

import pytest

from framelane import Client
from framelane_server.common.errors import ModelError
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import (
    ModelCollection,
    ModelSource,
    list_model_paths,
    parse_model_argument,
    parse_source,
)
from tests.support.harness import Server
from tests.support.model_directories import write_echo_model, write_published_vit
from tests.support.reference import create_test_image


@pytest.mark.parametrize(
    ("text", "name", "location"),
    [
        ("hf://microsoft/resnet-50", "resnet-50", "hf://microsoft/resnet-50"),
        ("hf://owner/net@refs/pr/1", "net", "hf://owner/net@refs/pr/1"),
        ("cats=hf://owner/net@v1", "cats", "hf://owner/net@v1"),
        ("models/birds/", "birds", "models/birds/"),
        ("models/birds/old/..", "birds", "models/birds/old/.."),
        ("runs/lr=0.1/best", "best", "runs/lr=0.1/best"),
        ("./lr=0.1", "lr-0.1", "./lr=0.1"),
        ("best=runs/lr=0.1", "best", "runs/lr=0.1"),
        ("My model (2)", "My-model-2", "My model (2)"),
    ],
)
def test_names_and_locations(text, name, location):
    source = parse_source(text)
    assert source == ModelSource(name, location) == pickle.loads(pickle.dumps(source))


def test_an_existing_path_is_not_split(tmp_path, monkeypatch):
    (tmp_path / "lr=0.1").mkdir()
    monkeypatch.chdir(tmp_path)
    assert parse_source("lr=0.1") == ModelSource("lr-0.1", "lr=0.1")
    assert parse_source(".").name == tmp_path.name


def test_a_tilde_after_the_name_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert parse_source("net=~/net").location == "/home/ada/net"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no model"),
        ("net=", "names no model"),
        ("=net", "cannot be a model's name"),
        ("two words=net", "cannot be a model's name"),
        ("..=net", "cannot be a model's name"),
        ("models/猫", "write NAME=models/猫"),
        ("hf://resnet-50", "expected hf://owner/name"),
        ("hf://owner/net@", "expected hf://owner/name"),
    ],
)
def test_invalid_sources_are_rejected(text, message):
    with pytest.raises(ModelError, match=message):
        parse_source(text)


def test_a_collection_serves_each_model_under_its_own_name(tmp_path):
    write_echo_model(tmp_path / "my echo", width=2, height=2)
    write_published_vit(tmp_path / "colours")
    (tmp_path / ".git").mkdir()
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "README.md").touch()
    with Server(tmp_path) as server, Client(server.address) as client:
        for name, class_count in (("colours", 3), ("my-echo", 12)):
            (result,) = client.infer([create_test_image(8, 8)], model=name, logits=True)
            assert len(result.logits) == class_count


def test_a_collection_lists_every_subdirectory_and_rejects_a_name(tmp_path):
    write_published_vit(tmp_path / "valid")
    (tmp_path / "empty").mkdir()
    assert parse_model_argument(str(tmp_path)) == ModelCollection(tmp_path)
    assert list_model_paths(tmp_path) == [tmp_path / "empty", tmp_path / "valid"]
    with pytest.raises(ModelError, match="a directory of models, which cannot share the name all"):
        parse_model_argument(f"all={tmp_path}")


def test_the_subdirectories_of_a_model_are_not_models(tmp_path):
    write_published_vit(write_published_vit(tmp_path) / "checkpoint-500")
    assert parse_model_argument(f"net={tmp_path}") == ModelSource("net", str(tmp_path))


def test_numbered_subdirectories_are_versions_unless_they_have_sibling_models(tmp_path):
    for name in ("9", "10"):
        write_published_vit(tmp_path / name)
    (tmp_path / "notes").mkdir()
    latest = parse_model_argument(f"net={tmp_path}")
    assert (latest.version, latest.network_path) == (10, tmp_path / "10")
    write_published_vit(tmp_path / "colours")
    assert parse_model_argument(str(tmp_path)) == ModelCollection(tmp_path)


def test_parsing_has_no_slow_imports():
    code = "import sys, framelane_server.loaders.sources; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"onnx", "huggingface_hub", "numpy"}.isdisjoint(modules)


@pytest.mark.parametrize(
    ("path", "reason"),
    [("net.pt", "not a directory"), ("absent", "no such directory"), ("", "contains neither")],
)
def test_an_unsupported_location_lists_the_supported_sources(tmp_path, path, reason):
    (tmp_path / "net.pt").touch()
    with pytest.raises(ModelError, match=f"{path}: {reason}.*model.toml.*hf://"):
        load_model(ModelSource("net", str(tmp_path / path)))
