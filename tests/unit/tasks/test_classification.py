"""The top-k kernel, without TensorRT."""

import numpy as np
import pytest

from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.tasks.classification import ClassificationConfig, ClassificationTask

pytestmark = pytest.mark.gpu


class SoftmaxTask(ClassificationTask):
    activation = "softmax"  # Even for one class, where the default is a sigmoid.


@pytest.mark.parametrize(("class_count", "top_k"), [(1, 1), (10, 10), (1000, 5), (21843, 100)])
def test_top_k_is_a_stable_sort_of_the_softmax(class_count, top_k):
    import cupy as cp

    logits = np.random.default_rng(class_count).normal(0, 30, (9, class_count)).astype(np.float32)
    logits[1], logits[2] = np.round(logits[1] / 20), 7
    logits[3, 1:] = -np.inf
    logits[8, -1] = np.nan
    with cp.cuda.using_allocator(None):
        source = cp.asarray(logits)
        indices, scores = cp.empty((9, top_k), "i4"), cp.empty((9, top_k), "f4")
    stream = cp.cuda.get_current_stream()

    signature = Signature((), (TensorSpec("logits", "float32", (-1, class_count)),))
    task = SoftmaxTask(ClassificationConfig(), signature, None, ())
    launch = task.create_gpu_postprocessor(9, None)
    outputs = {"CLASSES": indices.data.ptr, "SCORES": scores.data.ptr}
    launch(stream, [source.data.ptr], 0, len(logits), InferenceRequest(top_k=top_k), outputs)

    expected_indices = np.argsort(-logits[:8], axis=1, kind="stable")[:, :top_k]
    powers = np.exp(logits[:8].astype(float) - logits[:8].max(axis=1, keepdims=True))
    expected = np.take_along_axis(powers / powers.sum(axis=1, keepdims=True), expected_indices, 1)
    assert (indices.get()[:8] == expected_indices).all()
    np.testing.assert_allclose(scores.get()[:8], expected, rtol=1e-4, atol=1e-9)
    assert np.isnan(scores.get()[8]).all()
