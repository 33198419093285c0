"""A model's metadata, as a front end rebuilds it."""

import dataclasses

import numpy as np
import pytest

from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.frames.preprocess import Preprocess
from framelane_server.ipc.inference_messages import decode_model_info, encode_model_info
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.tasks import TASKS

INPUTS = (TensorSpec("image", "float32", (-1, 3, 4, 6)),)


def test_a_tensor_model_is_preserved():
    info = ModelInfo(
        name="m", inputs=INPUTS, outputs=INPUTS, output_labels={"y": ("a",)}, triton_config=b"\xff"
    )
    decoded = decode_model_info(encode_model_info(info))
    assert decoded == info
    assert type(decoded.inputs[0]) is TensorSpec


@pytest.mark.parametrize(
    ("task_name", "options", "output_shape", "labels"),
    [
        ("classification", {"activation": "sigmoid"}, (-1, 2), ("a", "b")),
        ("classification", {}, (-1, 2), ("a", "\udc80")),  # JSON allows a lone surrogate.
        ("embedding", {"normalise": True}, (-1, 8), ()),
        ("detection", {"layout": "yolov8", "min_score": 0.5}, (-1, 6, 100), ("a", "b")),
    ],
)
def test_an_image_models_task_is_rebuilt(task_name, options, output_shape, labels):
    mean_image = np.arange(72, dtype=np.float32).reshape(4, 6, 3)
    preprocess = Preprocess(width=6, height=4, pad_value=(1.0, 2.0, 3.0), mean_image=mean_image)
    signature = Signature(INPUTS, (TensorSpec("y", "float32", output_shape),))
    task_type = TASKS[task_name]
    task = task_type(task_type.config_type(**options), signature, preprocess, labels)
    info = ImageModelInfo.from_task("m", task, generation=3, tensor_names={"IMAGE": "x"})

    decoded = decode_model_info(encode_model_info(info))

    assert dataclasses.replace(decoded, preprocess=preprocess) == info
    assert (type(decoded.task), decoded.task.signature) == (task_type, signature)
    assert repr(decoded.preprocess) == repr(preprocess)
    np.testing.assert_array_equal(decoded.preprocess.mean_image, mean_image, strict=True)
