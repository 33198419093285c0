"""A graph with a fixed batch size is batched only if its rewrite returns the same values."""

import numpy as np
import pytest
from onnx.helper import make_node

from framelane_server.backends.output_checks import resolve_outputs
from tests.support.model_directories import make_model, run_graph, write_image_model
from tests.support.model_loading import get_load_error, load_model_from_path

# Each is a chain from an image of (batch, 3, 4, 4). A list is an integer constant, in which "B" is
# the exported batch size, and "previous" is the preceding result.
BATCHABLE_CHAINS = {
    "flatten": [("Reshape", "previous", ["B", -1])],
    "channel shuffle": [
        ("Reshape", "previous", [-1, 2, 8]),
        ("Transpose", "previous", {"perm": [1, 0, 2]}),
        ("Reshape", "previous", [2, "B", 3, 8]),
        ("Gather", "previous", np.array(1)),
    ],
    "sequence first": [
        ("Reshape", "previous", ["B", 6, 8]),
        ("Transpose", "previous", {"perm": [1, 0, 2]}),
        ("Reshape", "previous", [-1, 8]),
        ("Gemm", "previous", np.eye(8, dtype="f4")[::-1]),
        ("Reshape", "previous", [6, "B", 8]),
        ("Transpose", "previous", {"perm": [1, 0, 2]}),
    ],
    "resize to fixed sizes": [("Resize", "previous", "", "", ["B", 3, 8, 8])],
    "class token": [
        ("Reshape", "previous", ["B", 6, 8]),
        ("Concat", np.ones((1, 1, 8), "f4"), "previous", {"axis": 1}),
    ],
    "flat indices": [
        ("Reshape", "previous", [6, 8]),
        ("ArgMax", "previous", {"axis": 1, "keepdims": 0}),
        ("Mod", "previous", [6]),
        ("Gather", "0", "previous"),
        ("Reshape", "previous", [1, 48]),
    ],
}
UNBATCHABLE_CHAINS = {
    "the images of a batch would affect each other": [
        ("ReduceMean", "previous"),
        ("Mul", "previous", np.float32(0.01)),
        ("Add", "image", "previous"),
    ],
    "its rewrite for other sizes does not run": [
        ("Squeeze", "previous", [0]),
        ("Unsqueeze", "previous", [0]),
    ],
}


def create_chain(steps, batch_size=1):
    nodes, weights, previous = [], {}, "image"
    for operator, *operands in [*steps, ("Flatten", "previous")]:
        attributes = operands.pop() if isinstance(operands[-1], dict) else {}
        for index, operand in enumerate(operands):
            if isinstance(operand, str):
                operands[index] = previous if operand == "previous" else operand
                continue
            if isinstance(operand, list):
                operand = np.array([batch_size if size == "B" else size for size in operand])
            operands[index] = name = f"constant {len(weights)}"
            weights[name] = np.array(operand)
        previous = str(len(nodes))
        nodes.append(make_node(operator, operands, [previous], **attributes))
    tensors = {"image": ("f4", [batch_size, 3, 4, 4])}, {previous: ("f4", [batch_size, None])}
    return make_model(nodes, *tensors, weights)


def write_model(directory, graph, extra_toml=""):
    return write_image_model(directory / "net", graph, task="embedding", extra_toml=extra_toml)


def load_and_resolve(directory):
    return resolve_outputs(load_model_from_path(directory), directory.parent / "cache")


@pytest.mark.parametrize(
    ("name", "batch_size"),
    [*((name, 1) for name in BATCHABLE_CHAINS), ("channel shuffle", 3), ("sequence first", 2)],
)
def test_a_rewritten_graph_returns_each_images_own_output(tmp_path, name, batch_size):
    graph = create_chain(BATCHABLE_CHAINS[name], batch_size)
    model = load_and_resolve(write_model(tmp_path, graph))
    assert model.batch_sizes is None
    images = np.random.default_rng(0).random((5, 3, 4, 4), np.float32)
    expected = [run_graph(graph, np.stack([image] * batch_size))[0] for image in images]
    np.testing.assert_allclose(run_graph(model.network, images), expected, rtol=1e-6)


@pytest.mark.parametrize("cause", UNBATCHABLE_CHAINS)
def test_any_other_graph_runs_singly_with_a_warning_that_has_the_export_flag(
    tmp_path, caplog, cause
):
    graph = create_chain(UNBATCHABLE_CHAINS[cause])
    directory = write_model(tmp_path, graph)
    model = load_and_resolve(directory)
    assert (model.batch_sizes, model.network) == ((1,), load_model_from_path(directory).network)
    assert f"net fixes its batch size at 1, and {cause}" in caplog.text
    assert "dynamic=True" in caplog.text
    directory = write_model(tmp_path, graph, "batch_sizes = [1, 2]")
    assert "batch_sizes must be [1]" in get_load_error(directory, load_and_resolve)


def test_a_larger_fixed_size_fails_to_load_if_it_cannot_be_rewritten(tmp_path):
    graph = create_chain([("Add", "previous", np.float32([0, 1]).reshape(2, 1, 1, 1))], 2)
    message = get_load_error(write_model(tmp_path, graph), load_and_resolve)
    assert "fixes its batch size at 2" in message
    assert "dynamic_shapes" in message


def test_a_configured_batch_size_of_one_keeps_the_graph(tmp_path, caplog):
    directory = write_model(
        tmp_path, create_chain(BATCHABLE_CHAINS["flatten"]), "batch_sizes = [1]"
    )
    assert load_and_resolve(directory).network == load_model_from_path(directory).network
    assert not caplog.text
