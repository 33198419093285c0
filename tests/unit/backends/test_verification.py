"""The inputs and the rules of verification."""

import dataclasses
import math

import numpy as np
import pytest

from framelane_server.backends.reference import ReferenceRuntime
from framelane_server.backends.verification import (
    compute_min_cosine,
    find_worst_output,
    split_logits,
    verify_outputs,
)
from framelane_server.backends.verification_inputs import (
    generate_synthetic_images,
    generate_synthetic_tensors,
    get_optimal_shapes,
    read_verification_images,
)
from framelane_server.common.errors import ModelError, StartupError
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.frames.preprocess import Preprocess
from framelane_server.model import BuildSettings, ImageModelInfo, Model, ModelInfo, ShapeRange
from framelane_server.tasks import TASKS
from tests.support.reference import create_test_image, encode_image


def test_the_lowest_cosine_is_that_of_the_worst_row():
    expected = np.array([[3, 4], [0, 0], [1e30, 0]], np.float32)
    assert compute_min_cosine(expected * 2, expected) == pytest.approx(1)
    assert compute_min_cosine(np.array([[4, 3], [0, 0], [1, 0]], "f4"), expected) == pytest.approx(
        0.96
    )
    assert compute_min_cosine(np.zeros_like(expected), expected) == 0
    assert math.isnan(compute_min_cosine(np.full_like(expected, np.inf), expected))


EXPECTED = np.random.default_rng(0).normal(0, 1, (8, 50)).astype(np.float32)


def create_model_info(layout=None, **shapes):
    """Returns a classifier's metadata or, with `layout`, a detector's."""
    outputs = tuple(TensorSpec(name, "float32", (-1, *shape)) for name, shape in shapes.items())
    task_type = TASKS["detection" if layout else "classification"]
    config = task_type.config_type(**{"layout": layout} if layout else {})
    task = task_type(config, Signature((), outputs), Preprocess(width=8, height=8), ())
    return ImageModelInfo.from_task("m", task)


CLASSIFIER = create_model_info(logits=[50])


def create_engine_outputs(rows):
    return {1: rows, 3: rows[np.arange(9) % 8], 16: np.vstack([rows, rows])}


def add_noise(rows, level, seed=1):
    return rows + np.random.default_rng(seed).normal(0, level, rows.shape).astype(np.float32)


def verify_rows(precision, outputs, reference, info=CLASSIFIER):
    engines = {f"batches of {size}": split_logits(info, rows) for size, rows in outputs.items()}
    return verify_outputs(info, precision, engines, split_logits(info, reference), "ONNX Runtime")


def test_every_batch_size_must_match_the_reference():
    outputs = create_engine_outputs(add_noise(EXPECTED, 0.01))
    passed, message, summary = verify_rows("fp16", outputs, EXPECTED)
    assert (passed, message) == (True, "")
    assert summary.startswith("on 8 images: the lowest cosine with ONNX Runtime is 0.9999")
    outputs[16][-1] = add_noise(EXPECTED[-1], 0.2)
    with pytest.raises(ModelError, match=r"m fails .* FP16: in batches of 16, .* cosine of 0\.9"):
        verify_rows("fp16", outputs, EXPECTED).enforce_result("m", "fp16")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_infinite_logit_passes_only_where_the_reference_has_it(precision):
    masked = np.where(np.arange(50) == 3, -np.inf, EXPECTED)
    assert verify_rows(precision, create_engine_outputs(masked), masked).passed
    assert "not finite" in verify_rows(precision, create_engine_outputs(masked), EXPECTED).message
    assert (
        "not finite"
        in verify_rows(precision, create_engine_outputs(EXPECTED), EXPECTED * np.nan).message
    )


def test_selected_rows_may_change_order_but_not_value():
    info = ModelInfo(name="m", inputs=(), outputs=(TensorSpec("rows", "float32", (50, 8)),))

    def passes_verification(actual, ignores_order):
        return verify_outputs(
            info, "fp32", {"engine": [[actual]]}, [[EXPECTED.T]], "", ignores_order
        ).passed

    assert not passes_verification(EXPECTED.T[::-1], ignores_order=False)
    assert passes_verification(EXPECTED.T[::-1], ignores_order=True)
    assert not passes_verification(EXPECTED.T[:, ::-1], ignores_order=True)
    assert not passes_verification(np.zeros_like(EXPECTED.T), ignores_order=True)


@pytest.mark.parametrize(
    ("info", "large_columns", "output_name"),
    [
        (create_model_info("detr", logits=[5, 6], boxes=[5, 4]), np.s_[:30], "boxes"),
        (create_model_info("yolov8", all=[10, 5]), np.s_[:20], "all (scores)"),
        (create_model_info("yolov5", all=[5, 10]), np.arange(50) % 10 < 4, "(scores)"),
    ],
)
def test_large_values_do_not_mask_an_error_in_small_ones(info, large_columns, output_name):
    expected = EXPECTED.copy()
    expected[:, large_columns] *= 640
    actual = add_noise(expected, 0.2)
    assert compute_min_cosine(actual, expected) > 0.9999
    outputs, reference = split_logits(info, actual), split_logits(info, expected)
    name, correlation = find_worst_output(info, "int8", outputs, reference)
    assert name.endswith(output_name)
    assert correlation < 0.99


def test_int8_is_verified_by_mean_correlation_which_ignores_the_logit_offset():
    expected = EXPECTED - 30
    assert not verify_rows("fp16", {1: add_noise(EXPECTED, 0.1)}, EXPECTED).passed
    assert verify_rows("int8", {1: add_noise(expected, 0.1)}, expected).passed
    constant = np.full_like(expected, -30)
    assert compute_min_cosine(constant, expected) > 0.999
    assert "a mean correlation of 0.00000" in verify_rows("int8", {1: constant}, expected).message
    overflowed = expected.copy()
    overflowed[3, 7] = np.inf
    assert "not finite" in verify_rows("int8", {1: overflowed}, expected).message


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_correct_direction_with_the_wrong_norm_fails(precision):
    assert (
        "in batches of 8, its output logits has a norm of"
        in verify_rows(precision, {1: EXPECTED, 8: EXPECTED / 2}, EXPECTED).message
    )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_scalar_output_is_verified_by_more_than_its_sign(precision):
    info, expected = (
        create_model_info(logit=[1]),
        np.linspace(0, 4, 8, dtype="f4")[:, None],
    )
    assert verify_rows(precision, {1: expected - 1e-3}, expected + 1e-3, info=info).passed
    assert not verify_rows(precision, {1: expected[::-1] + 0.1}, expected + 0.1, info=info).passed


def test_tensor_outputs_must_match_in_shape_integers_and_non_finite_values():
    outputs = TensorSpec("values", "float32", (-1,)), TensorSpec("indices", "int64", (-1,))
    info = ModelInfo(name="m", inputs=(), outputs=outputs)
    values, indices = np.float32([1, 2, -np.inf]), np.arange(1000)

    def get_message(*actual):
        return verify_outputs(
            info, "fp16", {"profile 1": [actual]}, [(values, indices)], ""
        ).message

    assert get_message(values + 1e-3, indices) == ""
    assert "values is not finite" in get_message(np.float32([1, np.inf, -np.inf]), indices)
    assert "values has" in get_message(values[:2], indices)
    assert "indices has" in get_message(values, np.maximum(indices, 1))


def test_synthetic_tensors_follow_each_profile_and_are_deterministic():
    inputs = TensorSpec("x", "float32", (-1, 3, -1)), TensorSpec("k", "int64", ())
    info = ModelInfo(name="m", inputs=inputs, outputs=())
    profiles = tuple({"x": ShapeRange((1, 3, 1), (2, 3, n), (4, 3, 99))} for n in (5, 50))
    model = Model(info=info, network=b"", build=BuildSettings(profiles=profiles))
    assert get_optimal_shapes(model) == [[(2, 3, 5), ()], [(2, 3, 50), ()]]
    assert get_optimal_shapes(Model(info=info, network=b"")) == [[(1, 3, 64), ()]]
    first, second = (generate_synthetic_tensors(info, [(2, 3, 5), ()]) for _ in range(2))
    np.testing.assert_equal(first, second)
    assert [(x.dtype, x.shape) for x in first[0]] == [("float32", (2, 3, 5)), ("int64", ())]
    assert not np.array_equal(first[0][0], first[1][0])


def test_synthetic_images_are_deterministic_and_span_the_range():
    images = generate_synthetic_images()
    assert images == generate_synthetic_images()
    assert len(set(images)) == 8
    assert all(np.frombuffer(pixels, np.uint8).std() > 30 for _, pixels in images)


def test_the_first_visible_images_of_a_directory_are_read(tmp_path):
    (tmp_path / "labels.txt").write_text("cat")
    (tmp_path / ".thumbnails").mkdir()
    (tmp_path / ".thumbnails" / "cat.png").write_bytes(encode_image(create_test_image(9, 9), "PNG"))
    with pytest.raises(StartupError, match="no readable image"):
        read_verification_images(tmp_path, 10**8)
    (tmp_path / "more").mkdir()
    for width in range(10, 50):
        (tmp_path / "more" / f"{width}.png").write_bytes(
            encode_image(create_test_image(width, 9), "PNG")
        )
    assert [layout.width for layout, _ in read_verification_images(tmp_path, 10**8)] == [
        *range(10, 42)
    ]


def test_the_cache_key_depends_on_the_preprocess_values(tmp_path):
    def read_cached_result(result, **settings):
        info = dataclasses.replace(
            CLASSIFIER, preprocess=Preprocess(width=64, height=64, **settings)
        )
        reference = ReferenceRuntime(Model(info=info, network=b""), tmp_path)
        return reference.cache_result("key", lambda: result)

    mean_image = np.zeros((64, 64, 3), np.float32)
    assert read_cached_result(b"default") == b"default"
    assert read_cached_result(b"bgr", channels="bgr") == b"bgr"
    assert read_cached_result(b"zeros", mean_image=mean_image) == b"zeros"
    assert read_cached_result(b"recomputed", mean_image=mean_image.copy()) == b"zeros"
    mean_image[32, 32] = 1  # NumPy's `repr` omits this element.
    assert read_cached_result(b"changed", mean_image=mean_image) == b"changed"
