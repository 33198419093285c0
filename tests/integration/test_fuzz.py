"""Seeded fuzzing of every gRPC method, against a server with a memory limit.

No request may cause a server error, reveal a path or affect the next request. The REST tests fuzz
its JSON.
"""

import contextlib
import random
import resource
import time
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from framelane_proto.inference import inference_pb2 as oip
from framelane_proto.v1 import vision_pb2 as pb
from tests.support import model_directories
from tests.support.harness import Server, wait_until
from tests.support.inference_calls import (
    build_grpc_request,
    build_input,
    build_output,
    build_shared_memory_parameters,
    pack_bytes_elements,
)
from tests.support.reference import create_test_image, encode_image

MIB = 1 << 20
ITERATION_COUNT = 400
METHODS = {
    method.name: method
    for module in (pb, oip)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
SERVER_ERROR_CODES = {StatusCode.INTERNAL, StatusCode.UNKNOWN, StatusCode.UNAVAILABLE}
INTEGERS = [
    0,
    1,
    2,
    3,
    4,
    9,
    100,
    255,
    65535,
    65536,
    2**31 - 1,
    2**32 - 1,
    2**63 - 1,
    2**64 - 1,
    -1,
]
FLOATS = [0.0, 1.0, -1.0, 0.5, 1e-30, 1e38, float("inf"), float("nan")]
STRINGS = [
    *("", "sums", "embedder", "detector", "tiny", "1", "-1", "9" * 30, "memory", "a", "b", "image"),
    *("IMAGE", "CLASSES", "BOXES", "LOGITS", "features", "BYTES", "FP32", "UINT8", "float32", "O"),
    *("classification", "timeout", "priority", "shared_memory_offset", "shared_memory_byte_size"),
    *("..", "a/b", "\0", "\n%s{0}", "é\U0001f600" * 2000),
]
FILES = [
    encode_image(create_test_image(24, 16), file_format)
    for file_format in ("JPEG", "PNG", "GIF", "TIFF", "WEBP", "AVIF")
]
IMAGES = [
    *(pb.Image(encoded=file, regions=[{"width": 8, "height": 8}]) for file in FILES),
    pb.Image(raw={"format": 8, "width": 4, "height": 4, "planes": [{"data": bytes(24)}]}),
    pb.Image(
        raw={
            "format": 7,
            "width": 2,
            "height": 2,
            "white_level": 1,
            "planes": [{"data": bytes(16)}],
        }
    ),
    pb.Image(encoded_in_memory={"name": "memory", "size": len(FILES[0])}),
]
SUMS_INPUTS = [
    pb.Tensor(name=name, dtype=dtype, shape=[2, 4], data=bytes(32))
    for name, dtype in (("a", "float32"), ("b", "int32"))
]
EMBEDDER_INPUT = pb.Tensor(name="image", dtype="float32", shape=[1, 4, 4, 3], data=bytes(192))
MODEL_INFER_REQUESTS = [
    build_grpc_request(case)
    for case in (
        {
            "model_name": "tiny",
            "inputs": [build_input("IMAGE", "BYTES", [2, 1])],
            "outputs": [
                build_output("LOGITS", classification=2),
                build_output("SCORES", **build_shared_memory_parameters(40, 3000)),
            ],
            "parameters": {"priority": 1, "timeout": 10**8},
            "raw": [pack_bytes_elements(*FILES[:2])],
        },
        {
            "model_name": "sums",
            "inputs": [
                build_input(
                    "a", "FP32", [1, 4], parameters=build_shared_memory_parameters(16, 2048)
                ),
                build_input("b", "INT32", [1, 4], contents={"int_contents": [1, 2, 3, 4]}),
            ],
            "raw": [],
        },
    )
]
VALID_REQUESTS = {
    "Infer": [
        pb.InferRequest(model=name, images=[image], outputs={"top_k": 2, "logits": True})
        for name in ("tiny", "embedder", "detector")
        for image in IMAGES
    ],
    "InferStream": [pb.StreamRequest(model="detector", image=image) for image in IMAGES],
    "InferTensors": [
        pb.TensorRequest(model="sums", inputs=SUMS_INPUTS, outputs=["sum"]),
        pb.TensorRequest(model="embedder", inputs=[EMBEDDER_INPUT]),
    ],
    "ModelInfer": MODEL_INFER_REQUESTS,
    "ModelStreamInfer": MODEL_INFER_REQUESTS,
}


@pytest.fixture(scope="module")
def limited_server(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzz")
    model_directories.write_tensor_model(
        root / "sums", model_directories.create_arithmetic_graph(), "max_batch_size = 4"
    )
    model_directories.write_embedding_model(root / "embedder")
    model_directories.write_detection_model(root / "detector", "yolov8")
    limits = "--max-request-mib", 32, "--max-queued-mib", 32, "--max-pixels", 4_000_000
    with Server(root, tiny, *limits, "--frontends", 1, "--allow-shared-memory") as server:
        server.root, server.channel = root.parent, server.open_channel()
        before = server.get_children()
        for child in before:
            limit = child.memory_info().data + 1024 * MIB
            child.rlimit(resource.RLIMIT_DATA, (limit, limit))
        yield server
        assert server.get_children() == before


@pytest.fixture
def memory(limited_server):
    path = f"framelane-fuzz-{limited_server.process.pid}"
    file = Path("/dev/shm", path)
    file.write_bytes(FILES[0].ljust(2048, b"\0") + bytes(2048))
    limited_server.create_vision_stub().RegisterMemory(
        pb.RegisterMemoryRequest(name="memory", system_key=path, size=4096)
    )
    yield
    file.unlink()
    with contextlib.suppress(grpc.RpcError):  # The test may have unregistered it.
        limited_server.create_vision_stub().UnregisterMemory(
            pb.UnregisterMemoryRequest(name="memory")
        )


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(min(len(data), 400) + 1)
        data[index : index + rng.choice([0, 1, 1, 1, 4, len(data)])] = rng.randbytes(1)
    return bytes(data)


def generate_scalar(field, old_value, rng):
    if field.type == FieldDescriptor.TYPE_STRING:
        return rng.choice(STRINGS)
    if field.type == FieldDescriptor.TYPE_BYTES:
        return corrupt_bytes(old_value or b"", rng)
    if field.type == FieldDescriptor.TYPE_BOOL:
        return not old_value
    is_float = field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE)
    return rng.choice(FLOATS if is_float else INTEGERS)


def mutate_message(message, rng):
    """Change, add or remove one value, usually among the fields that are set."""
    present = [field for field, _ in message.ListFields()]
    if not (fields := present * 3 + list(message.DESCRIPTOR.fields)):
        return
    field = rng.choice(fields)
    value, message_type = getattr(message, field.name), field.message_type
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif message_type and message_type.GetOptions().map_entry:
        key = rng.choice([*value, rng.choice(STRINGS)])
        if message_type.fields_by_name["value"].message_type:
            mutate_message(value[key], rng)
    elif message_type and field.is_repeated:
        mutate_message(rng.choice(value) if value and rng.random() < 0.9 else value.add(), rng)
    elif message_type:
        mutate_message(value, rng)
    else:
        with contextlib.suppress(ValueError):  # The number does not fit the field.
            if not field.is_repeated:
                setattr(message, field.name, generate_scalar(field, value, rng))
            elif value and rng.random() < 0.8:
                index = rng.randrange(len(value))
                value[index] = generate_scalar(field, value[index], rng)
            else:
                value.append(generate_scalar(field, None, rng))


def generate_fuzzed_request(method, rng):
    message = GetMessageClass(method.input_type)()
    if method.name in VALID_REQUESTS:
        message.CopyFrom(rng.choice(VALID_REQUESTS[method.name]))
    for _ in range(rng.randint(1, 3)):
        mutate_message(message, rng)
    data = message.SerializeToString()
    return corrupt_bytes(data, rng) if rng.random() < 0.1 else data


def call_method(server, method, messages, **options):
    """Return the status code, and the responses and status details as text."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    parse = GetMessageClass(method.output_type).FromString
    call = server.channel.stream_stream(path, None, parse)(iter(messages), 60, **options)
    response_text = []
    with contextlib.suppress(grpc.RpcError):
        response_text.extend(map(str, call))
    return call.code(), " ".join([*response_text, call.details() or ""])


def assert_serves(server, name):
    for request in VALID_REQUESTS[name]:
        code, response_text = call_method(server, METHODS[name], [request.SerializeToString()])
        assert (code, "error" in response_text) == (StatusCode.OK, False), response_text


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize(
    "names",
    [*([name] for name in VALID_REQUESTS), sorted(set(METHODS) - set(VALID_REQUESTS))],
    ids=[*VALID_REQUESTS, "others"],
)
def test_no_request_causes_a_server_error(limited_server, names):
    rng, codes = random.Random(names[0]), set()
    for _ in range(ITERATION_COUNT):
        method = METHODS[rng.choice(names)]
        messages = [
            generate_fuzzed_request(method, rng) for _ in range(3 if method.client_streaming else 1)
        ]
        code, response_text = call_method(limited_server, method, messages)
        assert code not in SERVER_ERROR_CODES, (response_text, messages)
        for private_text in (
            "internal error",
            str(limited_server.root),
            "site-packages",
            "/proc/",
            " at 0x",
        ):
            assert private_text not in response_text, messages
        codes.add(code)
    assert {StatusCode.OK, StatusCode.INVALID_ARGUMENT} <= codes
    assert_serves(limited_server, names[0] if names[0] in VALID_REQUESTS else "InferTensors")


def test_messages_that_expand_when_decompressed_or_parsed_are_rejected(limited_server):
    infer, gzip = METHODS["Infer"], {"compression": grpc.Compression.Gzip}
    assert (
        call_method(
            limited_server, infer, [VALID_REQUESTS["Infer"][0].SerializeToString()], **gzip
        )[0]
        == StatusCode.OK
    )
    assert (
        call_method(limited_server, infer, [bytes(200 * MIB)], **gzip)[0]
        == StatusCode.RESOURCE_EXHAUSTED
    )
    code, response_text = call_method(
        limited_server, infer, [b"\x0a\x04tiny" + b"\x12\x00" * (15 * MIB)], **gzip
    )
    assert (code, "fields" in response_text) == (StatusCode.INVALID_ARGUMENT, True)


def test_a_burst_of_large_messages_stays_within_the_documented_memory(limited_server):
    (frontend,) = limited_server.get_children("frontend")
    raw = {"format": 1, "width": 2000, "height": 2000, "planes": [{"data": bytes(12_000_000)}]}
    request = pb.InferRequest(model="tiny", images=[{"raw": raw}] * 2).SerializeToString()
    infer = limited_server.channel.unary_unary("/framelane.v1.Vision/Infer")
    calls = [infer.future(request, timeout=100) for _ in range(50)]
    peak_bytes = 0
    while not all(each.done() for each in calls):
        usage = frontend.memory_info()
        peak_bytes = max(peak_bytes, usage.rss - usage.shared)
        time.sleep(0.005)
    assert {each.code() for each in calls} <= {StatusCode.OK, StatusCode.RESOURCE_EXHAUSTED}
    assert peak_bytes / MIB < 600 + 4 * 32 + 3 * 32 + 20 * 4
    # The front end detects the end of the burst when it next samples its memory usage.
    small = [VALID_REQUESTS["InferTensors"][0].SerializeToString()]
    wait_until(
        lambda: "in transit" not in call_method(limited_server, METHODS["InferTensors"], small)[1],
        5,
    )
    assert_serves(limited_server, "InferTensors")
