"""Loads models in the test process, without a server."""

import json

import pytest

from framelane_server.common.cache import FileCache
from framelane_server.common.errors import ModelError
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import ModelSource


def load_model_from_path(path, **options):
    return load_model(ModelSource("net", str(path)), path.parent / "cache", **options)


def build_plan(model, precision, cache_dir):
    """Builds the model's last engine with TensorRT for RTX, which needs no GPU."""
    pytest.importorskip("tensorrt_rtx")
    from framelane_server.backends.tensorrt.allocator import GpuAllocator
    from framelane_server.backends.tensorrt.builder import EngineBuilder
    from framelane_server.backends.tensorrt.engine_spec import choose_engine_specs

    spec = choose_engine_specs(model, precision)[-1]
    builder = EngineBuilder(model, precision, FileCache(cache_dir), False, spec.bucket)
    return builder.build_plan(spec.profiles, GpuAllocator(None), float)


def get_load_error(path, load=load_model_from_path):
    with pytest.raises(ModelError) as raised:
        load(path)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def update_json_file(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
