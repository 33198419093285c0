"""What the segmentation and depth tasks reject at load, and their verification rules."""

import numpy as np
import pytest

from framelane_server.common.errors import ModelError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.frames.preprocess import SAMPLE_DTYPE, Preprocess, pack_tensor_sample
from framelane_server.tasks import TASKS


def create_task(name, shape, labels=(), preprocess=None, **config):
    settings = Preprocess(width=64, height=32, **preprocess or {})
    image, output = TensorSpec("x", "float32", (-1, 3, 32, 64)), TensorSpec("y", "float32", shape)
    task_type = TASKS[name]
    signature = Signature((image,), (output,))
    return task_type(task_type.config_type(**config), signature, settings, labels)


@pytest.mark.parametrize(
    ("name", "shape", "settings", "message"),
    [
        ("depth", (-1, 32, 64), {"preprocess": {"fit": "crop", "shortest_side": 32}}, "crops it"),
        (
            "segmentation",
            (-1, 3, 8, 16),
            {"preprocess": {"resize_width": 70, "resize_height": 32}},
            "crops it",
        ),
        ("depth", (-1, 3, 32, 64), {}, "perhaps with one channel"),
        ("depth", (-1, 32, 32), {}, "aspect ratio"),
        ("segmentation", (-1, 32, 64, 5), {}, "check segmentation.layout"),
        ("segmentation", (-1, 1, 32, 64), {}, 'values must be "class_indices" or'),
        ("segmentation", (-1, 5), {}, r"reads \(batch, classes, height, width\)"),
        ("segmentation", (-1, 32, 64), {"values": "class_indices"}, "needs labels"),
        ("segmentation", (-1, 70_000, 1, 2), {}, "the limit is 65535"),
    ],
)
def test_network_whose_map_cannot_be_read_is_rejected(name, shape, settings, message):
    with pytest.raises(ModelError, match=message):
        create_task(name, shape, **settings)


def test_class_index_without_a_label_makes_its_row_invalid():
    task = create_task("segmentation", (-1, 1, 2), "abc", values="class_indices")
    maps = np.float32([[[0, 2]], [[0, 3]], [[-1, 0]], [[0.5, 1]]])
    samples = np.frombuffer(4 * pack_tensor_sample(task.preprocess, 0, None), SAMPLE_DTYPE)
    arrays = task.postprocess_cpu([maps], samples, InferenceRequest())
    assert task.find_valid_rows(arrays).tolist() == [True, False, False, False]


@pytest.mark.parametrize(("name", "channel_count"), [("segmentation", 7), ("depth", 1)])
def test_verification_accepts_fp16_rounding_and_catches_a_shifted_map(name, channel_count):
    task = create_task(name, (-1, channel_count, 32, 64))
    # The offset would hide the shift from a cosine.
    expected = np.random.default_rng(0).normal(10, 1, (channel_count, 32, 64)).astype(np.float32)
    rounded = expected.astype(np.float16).astype(np.float32)
    assert task.compare_results([rounded], [expected]) >= task.result_rule.min_mean
    assert task.compare_results([np.roll(expected, 1, 2)], [expected]) < task.result_rule.min_each


def test_padding_hides_no_error_in_a_depth_map():
    task, expected = create_task("depth", (-1, 32, 64)), np.zeros((32, 64), np.float32)
    assert task.compare_results([expected], [expected]) == 1
    expected[:4, :4] = 5
    assert task.compare_results([2 * expected], [expected]) == 0


@pytest.mark.parametrize(("second_score", "agreement"), [(9.995, 1), (9.98, 0)])
def test_only_tied_classes_may_change_order(second_score, agreement):
    expected = np.float32([10, second_score])[:, None, None] * np.ones((2, 1, 2))
    task = create_task("segmentation", (-1, 2, 1, 2))
    assert task.compare_results([expected[::-1]], [expected]) == agreement
