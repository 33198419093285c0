"""Triton's shared memory extensions: system memory on the CPU, and CUDA memory on a GPU."""

import numpy as np
import pytest
from grpc import StatusCode

from framelane_proto.inference import inference_pb2 as pb
from tests.compat import cases
from tests.compat.repository import write_small_models
from tests.support.harness import Server
from tests.support.inference_calls import (
    build_grpc_request,
    build_input,
    build_output,
    build_shared_memory_parameters,
    create_inference_stub,
    create_shared_memory_file,
    create_solid_png,
    get_rpc_error,
    pack_bytes_elements,
    parse_output_arrays,
)

MEANS = np.array([[200, 100, 50], [1, 2, 3], [10, 30, 20]], "f4")
FILES = pack_bytes_elements(*(create_solid_png(tuple(map(int, colour))) for colour in MEANS))
PIXELS = MEANS.reshape(3, 3, 1, 1) * np.ones((8, 8), "f4")
# The first 256 bytes are reserved for outputs.
CONTENT = bytes(256) + cases.A.tobytes() + PIXELS.tobytes() + FILES


def build_memory_parameters(data):
    return build_shared_memory_parameters(len(bytes(data)), CONTENT.index(bytes(data)))


def build_colours_case(name, datatype, shape, data):
    inputs = [build_input(name, datatype, shape, parameters=build_memory_parameters(data))]
    return {"model_name": "colours", "inputs": inputs, "raw": []}


@pytest.fixture(scope="module")
def stubs(tmp_path_factory, device):
    root = write_small_models(tmp_path_factory.mktemp("repository"))
    flags = "--frontends", 2, "--lanes", 2, "--allow-shared-memory"
    with Server(root, *flags, device=device) as server:
        yield [create_inference_stub(server) for _ in range(6)]


def call_memory_rpc(stub, device, action, **fields):
    method = f"{'Cuda' if device == 'cuda' else 'System'}SharedMemory{action}"
    return getattr(stub, method)(getattr(pb, f"{method}Request")(**fields))


@pytest.fixture
def read_memory(stubs, device):
    """Register CONTENT as `memory`, and yield a function that reads it."""
    fields = {"name": "memory", "byte_size": len(CONTENT)}
    with create_shared_memory_file(b"skip" + CONTENT) as path:
        if device == "cuda":
            import cupy

            with cupy.cuda.using_allocator(None):
                array = cupy.asarray(np.frombuffer(CONTENT, "u1"))
            cupy.cuda.Device().synchronize()
            fields["raw_handle"] = cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr)
        else:
            fields |= {"key": f"/{path.name}", "offset": 4}
        call_memory_rpc(stubs[0], device, "Register", **fields)
        yield lambda: array.get().tobytes() if device == "cuda" else path.read_bytes()[4:]
        call_memory_rpc(stubs[1], device, "Unregister")


@pytest.mark.parametrize(
    ("case", "name", "expected"),
    [
        (build_colours_case("IMAGE", "BYTES", [3, 1], FILES), "LOGITS", MEANS),
        (build_colours_case("pixels", "FP32", PIXELS.shape, PIXELS), "means", MEANS),
        (
            cases.build_sums_case({"parameters": build_memory_parameters(cases.A)}, raw=[cases.B]),
            "SUM",
            cases.A + cases.B.astype("f4"),
        ),
    ],
    ids=["image files", "an image model's tensor", "one of two input tensors"],
)
def test_inputs_and_outputs_may_be_in_shared_memory(stubs, read_memory, case, name, expected):
    for index, stub in enumerate(stubs):
        outputs = [build_output(name, **build_shared_memory_parameters(40, 40 * index))]
        response = stub.ModelInfer(build_grpc_request(case | {"outputs": outputs}))
        assert tuple(response.outputs[0].shape) == expected.shape
        assert parse_output_arrays(response) == {}
    assert (
        read_memory() == (expected.tobytes().ljust(40, b"\0") * 6).ljust(256, b"\0") + CONTENT[256:]
    )


def test_an_output_that_does_not_fit_writes_nothing(stubs, read_memory):
    for parameters in (
        build_shared_memory_parameters(31),
        build_shared_memory_parameters(32, len(CONTENT) - 31),
    ):
        message = build_grpc_request(
            cases.build_sums_case(outputs=[build_output("SUM", **parameters)])
        )
        assert get_rpc_error(stubs[0].ModelInfer, message)[0] == StatusCode.INVALID_ARGUMENT
    assert read_memory() == CONTENT


@pytest.mark.usefixtures("read_memory")
def test_a_region_is_visible_to_every_front_end_until_it_is_unregistered(stubs, device):
    other_device = "cpu" if device == "cuda" else "cuda"
    call_memory_rpc(stubs[0], other_device, "Unregister", name="memory")
    for stub in stubs:
        (region,) = call_memory_rpc(stub, device, "Status").regions.values()
        assert (region.name, region.byte_size) == ("memory", len(CONTENT))
        assert not call_memory_rpc(stub, other_device, "Status").regions
    for stub in stubs[:2]:
        call_memory_rpc(stub, device, "Unregister", name="memory")
    message = build_grpc_request(
        cases.build_sums_case({"parameters": build_memory_parameters(cases.A)}, raw=[cases.B])
    )
    assert {get_rpc_error(stub.ModelInfer, message)[0] for stub in stubs} == {StatusCode.NOT_FOUND}
