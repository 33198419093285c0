"""Incremental ONNX parsing, graph fingerprints, and the file cache that they index."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from framelane_server.common.cache import FileCache
from framelane_server.graphs.inspection import compute_fingerprint
from framelane_server.graphs.reader import parse_onnx_file
from tests.support.model_directories import make_model
from tests.support.model_loading import load_model_from_path

# Field 1000, which ONNX does not define, in each wire type.
UNKNOWN_FIELDS = (
    b"\xc0\x3e\x81\x01",
    b"\xc1\x3e8 bytes.",
    b"\xc2\x3e\x02hi",
    b"\xc3\x3e\xc4\x3e",
    b"\xc5\x3efour",
)


def create_small_model():
    nodes = [helper.make_node("Clip", ["x", "low", "high"], ["y"])]
    weights = {"low": np.float32([1]), "high": np.float32([2, 3])}
    model = make_model(nodes, {"x": ("f4", ["N", 2])}, {"y": ("f4", ["N", 2])}, weights)
    model.graph.initializer.append(helper.make_tensor("listed", onnx.TensorProto.FLOAT, [1], [4]))
    model.graph.doc_string = "Long enough for two bytes of length. " * 2
    return model


SERIALISED = create_small_model().SerializeToString()


def parse_and_serialise(parse, source):
    try:
        return parse(source).SerializeToString()
    except DecodeError:
        return None


@pytest.fixture(scope="module")
def parsers_agree(tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "model.onnx"

    def compare_parsers(content):
        path.write_bytes(content)
        return parse_and_serialise(parse_onnx_file, path) == parse_and_serialise(
            onnx.ModelProto.FromString, content
        )

    return compare_parsers


def test_a_truncated_file_is_parsed_as_protobuf_parses_it(parsers_agree):
    assert [
        size for size in range(len(SERIALISED) + 1) if not parsers_agree(SERIALISED[:size])
    ] == []


@pytest.mark.parametrize(
    "field", [*UNKNOWN_FIELDS, SERIALISED, b"\x3a\x00", b"\x3a" + b"\xff" * 11]
)
def test_unusual_fields_are_parsed_as_protobuf_parses_them(parsers_agree, field):
    in_graph = b"\x3a" + bytes([len(field) % 128]) + field
    assert all(
        map(parsers_agree, (field, field + SERIALISED, SERIALISED + field, in_graph + SERIALISED))
    )


@given(st.integers(0, len(SERIALISED) - 1), st.binary(max_size=3))
def test_a_corrupt_file_is_parsed_as_protobuf_parses_it(parsers_agree, offset, corruption):
    assert parsers_agree(SERIALISED[:offset] + corruption + SERIALISED[offset + 1 :])


def test_every_bit_of_a_graph_affects_its_fingerprint():
    contents = {SERIALISED}
    for offset in range(len(SERIALISED)):
        for bit in (1, 8, 128):  # The last makes text that is not UTF-8.
            changed = (
                SERIALISED[:offset] + bytes([SERIALISED[offset] ^ bit]) + SERIALISED[offset + 1 :]
            )
            contents.add(parse_and_serialise(onnx.ModelProto.FromString, changed) or SERIALISED)
    for field in UNKNOWN_FIELDS:
        for get_message in (lambda m: m, lambda m: m.graph, lambda m: m.graph.initializer[0]):
            get_message(model := create_small_model()).MergeFromString(field)
            contents.add(model.SerializeToString())
    models = [*map(onnx.ModelProto.FromString, contents), create_small_model()]
    assert len(set(map(compute_fingerprint, models))) == len(contents) > len(SERIALISED)


def test_a_mapped_entry_stays_valid_after_it_is_replaced(tmp_path):
    cache = FileCache(tmp_path)
    cache.write_entry("key", original := bytes(range(256)) * 20_000)
    mapped = cache.map_entry("key")
    cache.write_entry("key", b"")
    assert (mapped, cache.map_entry("key")) == (original, b"")


def test_corruption_at_the_end_of_a_large_entry_is_detected(tmp_path, caplog):
    cache = FileCache(tmp_path)
    cache.write_entry("key", bytes(5 << 20))
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert cache.map_entry("key") is None
    assert "is corrupt" in caplog.text


def test_only_identical_networks_share_a_cached_plan(tiny, tmp_path, monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")
    from framelane_server.backends.tensorrt import engine
    from framelane_server.backends.tensorrt.engine_spec import choose_engine_specs

    monkeypatch.setattr(engine, "describe_device", lambda: "a GPU")
    monkeypatch.setattr(engine, "Engine", lambda plan, *_: plan)
    model, retrained = load_model_from_path(tiny), load_model_from_path(tiny)
    weight = retrained.network.graph.initializer[-1]
    weight.raw_data = bytes(len(weight.raw_data))
    spec = choose_engine_specs(model, "fp16")[0]
    for artifact in ("plan", "kernels"):
        engine.EngineCache(model, tmp_path).store_artifact(spec, artifact, artifact.encode() * 99)

    def load_cached_plan(model):
        return engine.EngineCache(model, tmp_path).load_engine(model, spec, None)

    assert load_cached_plan(load_model_from_path(tiny)) == b"plan" * 99
    assert load_cached_plan(retrained) is None
    assert load_cached_plan(replace(model, quantised_network=retrained.network)) is None
    # It would raise a TypeError if it accepted only bytes.
    assert trt.Runtime(trt.Logger()).deserialize_cuda_engine(load_cached_plan(model)) is None
