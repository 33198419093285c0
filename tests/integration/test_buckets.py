"""A model with buckets returns what its network computes for each unpadded image."""

import dataclasses

import numpy as np
import pytest
from onnx.helper import make_node

from framelane import Client, Pixels
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.frames.preprocess import Preprocess, pack_samples, pack_tensor_sample
from framelane_server.loaders.model_directory import write_model_directory
from framelane_server.scheduling.job_queue import JobQueue
from framelane_server.scheduling.jobs import Job
from tests.support.harness import Server
from tests.support.model_directories import make_model, run_graph, write_image_model
from tests.support.model_loading import build_plan, load_model_from_path
from tests.support.reference import compute_network_input, create_test_image

SETTINGS = {
    "fit": "pad",
    "width": 64,
    "height": 64,
    "shortest_side": 32,
    "longest_side": 64,
    "buckets": ((44, 32), (64, 32), (32, 64)),
}
PREPROCESS = Preprocess(**SETTINGS, mean=(128,), std=(64,))
IMAGE_SIZES = [(80, 60), (60, 80), (200, 70), (50, 50), (90, 61), (30, 200), (64, 48)]


def create_moments_graph(height="H", width="W"):
    """Its outputs depend on the position of every pixel, and not on the padding."""
    nodes = [
        make_node("Conv", ["image", "filters"], ["features"], strides=[2, 2]),
        make_node("Unsqueeze", ["mask", "channel_axis"], ["planes"]),
        make_node("MaxPool", ["planes"], ["cells"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("CumSum", ["cells", "row_axis"], ["rows"]),
        make_node("CumSum", ["cells", "column_axis"], ["columns"]),
        make_node("Sub", ["rows", "columns"], ["positions"]),
        make_node("Mul", ["features", "positions"], ["moments"]),
        make_node("ReduceSum", ["moments", "spatial_axes"], ["y"], keepdims=0),
    ]
    weights = {
        "filters": np.random.default_rng(0).normal(0, 0.01, (16, 3, 2, 2)).astype(np.float32),
        "channel_axis": np.array([1]),
        "row_axis": np.array(2),
        "column_axis": np.array(3),
        "spatial_axes": np.array([2, 3]),
    }
    inputs = {
        "image": ("float32", ["N", 3, height, width]),
        "mask": ("float32", ["N", height, width]),
    }
    return make_model(nodes, inputs, {"y": ("float32", ["N", 16])}, weights)


def write_bucket_model(directory, graph=None, **overrides):
    return write_image_model(
        directory,
        graph or create_moments_graph(),
        task="embedding",
        extra_toml="batch_sizes = [1, 4]\nlanes = 2",
        **SETTINGS | {"mean": 128, "std": 64} | overrides,
    )


def assert_matches_full_input(embedding, pixels):
    image, mask = compute_network_input(PREPROCESS, pixels)
    inputs = image.transpose(2, 0, 1)[None].astype("f4"), mask[None].astype("f4")
    (expected,) = run_graph(create_moments_graph(), *inputs)
    np.testing.assert_allclose(embedding, expected, atol=0.02 * abs(expected).max())


@pytest.fixture(scope="module")
def client(tmp_path_factory, device):
    directory = write_bucket_model(tmp_path_factory.mktemp("models") / "moments")
    with Server(directory, device=device) as server, Client(server.address) as client:
        yield client


def test_images_of_every_aspect_ratio_share_a_request(client):
    images = [create_test_image(*size, seed) for seed, size in enumerate(IMAGE_SIZES * 3)]
    for result, pixels in zip(client.infer(images), images, strict=True):
        assert_matches_full_input(result.embedding, pixels)


def test_the_regions_of_one_image_can_need_different_buckets(client):
    pixels = create_test_image(220, 210)
    regions = [(index, 9, *size) for index, size in enumerate(IMAGE_SIZES)]
    results = client.infer([Pixels(pixels, regions=regions)])[0].predictions
    for result, (x, y, width, height) in zip(results, regions, strict=True):
        assert_matches_full_input(result.embedding, pixels[y : y + height, x : x + width])


def pack_image(width, height):
    return pack_samples(
        PREPROCESS, FrameLayout.create_packed(PixelFormat.RGB, width, height, 1), ()
    )


@pytest.mark.parametrize(
    ("size", "expected"),
    [((50, 50), (44, 32)), ((88, 64), (44, 32)), ((90, 64), (64, 32)), ((60, 80), (32, 64))],
)
def test_an_image_takes_the_smallest_bucket_that_contains_it(size, expected):
    assert PREPROCESS.find_input_size(pack_image(*size)) == expected


def test_an_image_that_no_bucket_contains_is_scaled_down_to_the_best_one():
    preprocess = dataclasses.replace(PREPROCESS, buckets=((44, 32), (32, 40)))
    assert preprocess.compute_placement(200, 100) == (44, 22, 0, 0)
    assert preprocess.compute_placement(100, 200) == (20, 40, 0, 0)


def test_preprocessed_tensors_need_a_bucket_of_the_full_size():
    with pytest.raises(InvalidInputError, match="no bucket of 64x64"):
        pack_tensor_sample(PREPROCESS, 0, None)
    preprocess = dataclasses.replace(PREPROCESS, buckets=((44, 32), (64, 64)))
    assert preprocess.find_input_size(pack_tensor_sample(preprocess, 0, None)) == (64, 64)


def test_a_batch_has_one_bucket_and_a_rare_bucket_waits_for_at_most_seven_batches():
    queue = JobQueue(4, 1 << 20, PREPROCESS)
    sizes = [(60, 80)] + [(80, 60)] * 80
    jobs = [Job(index, samples=pack_image(*size)) for index, size in enumerate(sizes)]
    queue.add_jobs(InferenceRequest(), jobs, None, 0)
    batches = list(iter(lambda: [entry[1].id for entry in queue.pop_batch(1).entries], []))
    assert batches[7] == [0]
    assert [len(batch) for batch in batches].count(4) == 20


def test_a_written_directory_keeps_its_buckets(tmp_path):
    model = load_model_from_path(write_bucket_model(tmp_path / "net"))
    (tmp_path / "copy").mkdir()
    write_model_directory(model, tmp_path / "copy")
    assert load_model_from_path(tmp_path / "copy").info.preprocess.buckets == SETTINGS["buckets"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"graph": create_moments_graph(64, 64)}, "an image and a mask of dynamic size"),
        ({"buckets": [(66, 32)]}, "buckets must be distinct sizes within 64x64"),
        ({"buckets": [(44, 32, 1)]}, r"buckets must be a list of up to 16 \[width, height\]"),
        ({"size_multiple": 16}, "size_multiple must be a divisor"),
    ],
)
def test_invalid_buckets_are_rejected(tmp_path, overrides, message):
    with pytest.raises(ModelError, match=message):
        load_model_from_path(write_bucket_model(tmp_path / "net", **overrides))


def test_tensorrt_builds_an_engine_for_each_bucket(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    from framelane_server.backends.tensorrt.engine_spec import choose_engine_specs

    buckets = [*SETTINGS["buckets"], (64, 64)]
    model = load_model_from_path(write_bucket_model(tmp_path / "net", buckets=buckets))
    specs = choose_engine_specs(model, "fp16")
    assert [str(spec).removeprefix("FP16 for batches of ") for spec in specs] == [
        *("1 at 64x64", "1 at 64x32", "1 at 32x64"),
        *("4 at 44x32", "4 at 64x32", "4 at 32x64"),
    ]
    assert len(build_plan(model, "fp16", tmp_path)) > 1000
