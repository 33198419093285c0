"""A model.toml's preprocessing reaches the network, on each device."""

import numpy as np
import pytest

from framelane import Client
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from tests.support import reference
from tests.support.harness import Server
from tests.support.model_directories import write_echo_model

SETTINGS = {
    "detr": {"fit": "pad", "shortest_side": 24, "longest_side": 40, "mask": "int64", "mean": 120},
    "bytes": {"fit": "letterbox", "pad_value": 114, "dtype": "uint8", "layout": "interleaved"},
    "fp16": {"dtype": "float16", "channels": "bgr", "mean": [9, 99, 199], "resizer": "opencv"},
    "grey": {"channels": "grey", "mean_image": np.arange(1600, dtype="f4").reshape(40, 40, 1) / 9},
}


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    return {
        name: write_echo_model(
            root / name, width=40, height=40, extra_toml="batch_sizes = [2]", **settings
        )
        for name, settings in SETTINGS.items()
    }


def test_each_model_gets_its_own_input(model_directories, device):
    images = [reference.create_test_image(200, 90), reference.create_test_image(50, 70, seed=1)]
    arguments = *model_directories.values(), "--lanes", 1, "--frontends", 0
    with Server(*arguments, device=device) as server, Client(server.address) as client:
        for name, directory in model_directories.items():
            settings = load_model(parse_source(str(directory))).info.preprocess
            for result, rgb in zip(client.infer(images, name, logits=True), images, strict=True):
                image, mask = reference.compute_network_input(settings, rgb)
                image = image.transpose(2, 0, 1) if settings.layout == "planar" else image
                reference.assert_images_close(result.logits[: image.size], image.ravel())
                if name == "detr":
                    assert (result.logits[image.size :] == mask.ravel()).all()
