"""Kernel compilation, plan building and the engine cache. Most need the libraries but no GPU."""

import hashlib
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest
from onnx import helper

from framelane_server.common.cache import FileCache
from framelane_server.common.errors import ModelError, StartupError
from framelane_server.common.tensors import TensorSpec
from framelane_server.frames.jpeg import DECODER_STATE_BYTES, SCAN_DTYPE
from framelane_server.frames.preprocess import SAMPLE_DTYPE, Preprocess
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from framelane_server.model import BuildSettings
from tests.support.harness import Server
from tests.support.tensor_models import create_counting_model, create_dynamic_convolution_model


def test_the_kernels_compile_and_their_struct_sizes_match_python():
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    from framelane_server.cuda import kernels

    settings = Preprocess(width=224, height=224, interpolation="bicubic", dtype="float16")
    image = TensorSpec("image", "float16", (-1, 112, 112, 16))
    mask = TensorSpec("mask", "float16", (-1, 224, 224))
    resize = kernels.generate_resize_source(settings, image, mask) + "static_assert(BLOCK == 2);"
    read_source = kernels.read_kernel_source
    for name, code, struct_sizes in (
        (b"make_inputs", resize, {"Sample": SAMPLE_DTYPE.itemsize}),
        (b"find_blocks", read_source("jpeg_scan.cu"), {"Scan": SCAN_DTYPE.itemsize}),
        (b"find_scans", read_source("jpeg_script.cu"), {}),
        (b"decode_scans", read_source("jpeg_progressive.cu"), {}),
        (b"make_rgb", read_source("jpeg_pixels.cu"), {"DecoderState": DECODER_STATE_BYTES}),
        (b"top_k", read_source("top_k.cu"), {}),
        (b"render_classes", read_source("maps.cu"), {"RasterTarget": 16}),
        (b"copy_rows", read_source("copy_rows.cu"), {}),
        (b"score_labels", read_source("score_labels.cu"), {}),
        (b"embed", read_source("embed.cu"), {}),
        (b"select_boxes", read_source("detect.cu"), {"Candidate": 32, "Status": 8}),
    ):
        for struct, size in struct_sizes.items():
            code += f"static_assert(sizeof({struct}) == {size});"
        program = nvrtc.createProgram(code, "kernel.cu", (), ())
        nvrtc.compileProgram(program, ("--std=c++17", "-arch=sm_75"))
        assert name in nvrtc.getCUBIN(program)


@pytest.fixture
def build_plan(tmp_path):
    """Return a function that builds a model's first plan, and returns it with its progress."""
    pytest.importorskip("tensorrt_rtx")
    from framelane_server.backends.tensorrt.allocator import GpuAllocator
    from framelane_server.backends.tensorrt.builder import EngineBuilder
    from framelane_server.backends.tensorrt.engine_spec import choose_engine_specs

    def build_plan(model, precision="fp32"):
        progress, profiles = [], choose_engine_specs(model, precision)[0].profiles
        builder = EngineBuilder(model, precision, FileCache(tmp_path), target_current_gpu=False)
        return builder.build_plan(profiles, GpuAllocator(None), progress.append), progress

    return build_plan


def test_tensorrt_builds_the_rewritten_network_and_reports_progress(build_plan, tiny):
    model = load_model(parse_source(str(tiny)))
    settings = BuildSettings(workspace_mib=64, optimisation_level=1, aux_streams=1, debug_sync=True)
    plan, progress = build_plan(replace(model, build=settings), "fp16")
    assert len(plan) > 1000
    assert 0 < progress[0] < progress[-1] <= 1


def test_an_error_includes_the_message_from_tensorrt(build_plan, tiny):
    model = load_model(parse_source(str(tiny)))
    model.network.graph.node[1].op_type = "Unheard"
    with pytest.raises(ModelError, match=r"(?s)TensorRT cannot read tiny: .*Unheard"):
        build_plan(model, "fp16")


@pytest.mark.parametrize(
    "setting", [{"timing_cache": True}, {"timing_iterations": 2}, {"persistent_cache_mib": 2}]
)
def test_a_setting_that_tensorrt_for_rtx_lacks_is_rejected_by_name(build_plan, tiny, setting):
    model = replace(load_model(parse_source(str(tiny))), build=BuildSettings(**setting))
    with pytest.raises(ModelError, match=f"for RTX .* has no {next(iter(setting))}"):
        build_plan(model)


def test_dynamic_dimensions_get_default_profiles_or_an_error(build_plan):
    assert build_plan(create_dynamic_convolution_model(kernel=9))[0]
    model = create_dynamic_convolution_model(kernel=251)
    pattern = f"build {model.info.name}: .*Error.* had default ranges: set build.profiles"
    with pytest.raises(ModelError, match=pattern):
        build_plan(model)


def test_a_loop_that_tensorrt_would_pad_with_stale_memory_is_rejected(build_plan):
    model = create_counting_model()
    with pytest.raises(ModelError, match="the Loop that makes counted can end early"):
        build_plan(model)
    model.network.graph.node[0].attribute[0].g.node[1].CopyFrom(
        helper.make_node("Identity", ["condition_in"], ["condition_out"])
    )
    assert build_plan(model)[0]


def test_large_inputs_get_small_batches_and_tensor_models_their_max_batch_size(tiny):
    from framelane_server.backends.tensorrt.engine_spec import choose_batch_sizes

    model = load_model(parse_source(str(tiny)))
    sizes = [
        choose_batch_sizes(
            replace(model, info=replace(model.info, preprocess=Preprocess(width=n, height=n)))
        )
        for n in (224, 384, 640, 1334, 4096)
    ]
    assert [batch_sizes[-1] for batch_sizes in sizes] == [64, 32, 16, 2, 1]
    tensor_model = create_dynamic_convolution_model(kernel=1, max_batch_size=10)
    assert choose_batch_sizes(tensor_model) == (1, 4, 8, 10)


def test_the_cache_returns_only_intact_entries(tmp_path):
    cache = FileCache(tmp_path / "new")
    cache.write_entry("key", b"plan" * 100)
    assert (cache.read_entry("key"), cache.read_entry("another key")) == (b"plan" * 100, None)

    (entry,) = (tmp_path / "new").iterdir()
    content = entry.read_bytes()
    for corrupt_content in (b"", content[:-1], content[:50] + b"?" + content[51:]):
        entry.write_bytes(corrupt_content)
        assert cache.read_entry("key") is None


def test_the_caches_lock_has_one_holder_at_a_time(tmp_path):
    def read_under_lock():
        with FileCache(tmp_path).lock_entry("model"):
            return FileCache(tmp_path).read_entry("plan")

    with ThreadPoolExecutor(1) as pool, FileCache(tmp_path).lock_entry("model"):
        future = pool.submit(read_under_lock)
        assert not wait([future], 0.2).done
        FileCache(tmp_path).write_entry("plan", b"built once")
    assert future.result() == b"built once"


def test_a_cache_that_cannot_be_written_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="not a directory; choose another with --cache-dir"):
        FileCache(tmp_path / "file" / "cache").write_entry("key", b"plan")


@pytest.mark.gpu
def test_engines_are_cached_and_rebuilt_when_corrupt_or_stale(echo, tmp_path):
    def count_builds():
        with Server(echo, "--cache-dir", tmp_path, "--frontends", 0, device="cuda") as server:
            return server.log.count("Building")

    assert [count_builds(), count_builds()] == [1, 0]
    for entry in (tmp_path / "engines").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert count_builds() == 1
    for entry in (tmp_path / "engines").iterdir():  # Intact, but TensorRT rejects it.
        entry.write_bytes(hashlib.sha256(b"stale" * 99).digest() + b"stale" * 99)
    assert count_builds() == 1
