"""Valid and invalid requests for both Triton and framelane. They run in definition order."""

import gzip
import zlib

import numpy as np

from tests.compat.repository import TYPES
from tests.support.inference_calls import (
    build_input,
    build_output,
    build_rest_request,
    build_shared_memory_parameters,
    create_solid_png,
    pack_bytes_elements,
)

A = np.array([[0.5, 3.25, -1, 2], [4, 0.125, 0, 9]], "f4")
B = np.array([[1, 2, 3, 4], [7, -6, 5, 0]], "i4")
SAMPLES = {name: np.array([0, 1], dtype) for name, dtype in TYPES.items()}
MEMORY_BYTES = 256  # The size of the shared memory region, which starts with A.


FILES = create_solid_png((200, 100, 50)), create_solid_png((1, 2, 3))


def build_sums_case(a=None, b=None, raw=(A, B), **fields):
    inputs = [
        build_input("A", "FP32", A.shape) | (a or {}),
        build_input("B", "INT32", B.shape) | (b or {}),
    ]
    return {"model_name": "sums", "inputs": inputs, "raw": raw} | fields


def build_negate_case(shape, **fields):
    x = np.arange(np.prod(shape), dtype="f4") + 1
    return {
        "model_name": "negate",
        "inputs": [build_input("X", "FP32", shape)],
        "raw": [x],
    } | fields


def build_colours_case(data, shape=(2, 1), **fields):
    image = build_input("IMAGE", "BYTES", shape, **fields)
    return {"model_name": "colours", "inputs": [image], "raw": [] if fields else [data]}


def build_types_case(**fields):
    inputs = [build_input(name, name, [2]) for name in TYPES]
    return {"model_name": "types", "inputs": inputs, "raw": list(SAMPLES.values())} | fields


def build_batch_case(row_count):
    shape = {"shape": [row_count, 4]}
    return build_sums_case(
        shape, shape, [np.ones((row_count, 4), "f4"), np.ones((row_count, 4), "i4")]
    )


# Each case is sent to ModelInfer, to ModelStreamInfer, and to REST with binary tensors.
INFERENCES = {
    "newest version": build_sums_case(),
    "older version": build_sums_case(model_version="1"),
    "id": build_sums_case(id="request-1"),
    "one output": build_sums_case(outputs=[build_output("NEGATED")]),
    "outputs in another order": build_sums_case(
        outputs=[build_output("SUM"), build_output("NEGATED")]
    ),
    "inputs in another order": build_sums_case(
        inputs=build_sums_case()["inputs"][::-1], raw=[B, A]
    ),
    "full batch": build_batch_case(8),
    "no batch dimension": build_negate_case([5, 3]),
    "empty tensor": build_negate_case([0, 3]),
    "every datatype": build_types_case(),
    "every datatype but FP16": build_types_case(
        outputs=[build_output(f"{t}_OUT") for t in TYPES if t != "FP16"]
    ),
    "images": build_colours_case(pack_bytes_elements(*FILES)),
    "priority": build_sums_case(parameters={"priority": 1}),
    "large priority": build_sums_case(parameters={"priority": 2**40}),
    "timeout": build_sums_case(parameters={"timeout": 60_000_000}),
    "shortest timeout": build_sums_case(parameters={"timeout": 1}),
    "no timeout": build_sums_case(parameters={"timeout": 0}),
    "custom parameter": build_sums_case(parameters={"custom": "text"}),
    "sequence": build_sums_case(parameters={"sequence_id": 5, "sequence_start": True}),
    "classification": build_sums_case(outputs=[build_output("SUM", classification=2)]),
    "classification past the labels": build_sums_case(
        outputs=[build_output("SUM", classification=9)]
    ),
    "classification of integers": build_sums_case(
        outputs=[build_output("NEGATED", classification=1)]
    ),
    "classification with no batch": build_negate_case(
        [2, 3], outputs=[build_output("Y", classification=4)]
    ),
    "classification of 0": build_sums_case(outputs=[build_output("SUM", classification=0)]),
    "classification of booleans": build_types_case(
        outputs=[build_output("BOOL_OUT", classification=1)]
    ),
    "negative classification": build_sums_case(outputs=[build_output("SUM", classification=-1)]),
    "classification as text": build_sums_case(outputs=[build_output("SUM", classification="2")]),
    "unknown model": build_sums_case(model_name="other"),
    "unknown version": build_sums_case(model_version="3"),
    "version 0": build_sums_case(model_version="0"),
    "version as text": build_sums_case(model_version="newest"),
    "missing input": build_sums_case(inputs=build_sums_case()["inputs"][:1], raw=[A]),
    "no inputs": build_sums_case(inputs=[], raw=[]),
    "unknown input": build_sums_case(b={"name": "C"}),
    "repeated input": build_sums_case(b=build_sums_case()["inputs"][0]),
    "wrong datatype": build_sums_case(b={"datatype": "FP32"}),
    "unknown datatype": build_sums_case(b={"datatype": "INT31"}),
    "text for numbers": build_sums_case(b={"datatype": "BYTES"}),
    "wrong shape": build_sums_case(a={"shape": [2, 2]}),
    "wrong rank": build_sums_case(a={"shape": [8]}),
    "negative size": build_sums_case(a={"shape": [-1, 4]}),
    "huge size": build_sums_case(a={"shape": [2**62, 4]}),
    "unequal batches": build_sums_case(a={"shape": [1, 4]}, raw=[A[0], B]),
    "empty batch": build_batch_case(0),
    "batch too large": build_batch_case(9),
    "too few bytes": build_sums_case(raw=[A[0], B]),
    "too many bytes": build_sums_case(raw=[np.tile(A, 2), B]),
    "unknown output": build_sums_case(outputs=[build_output("OTHER")]),
    "repeated output": build_sums_case(outputs=[build_output("SUM"), build_output("SUM")]),
    "negative priority": build_sums_case(parameters={"priority": -1}),
    "priority as text": build_sums_case(parameters={"priority": "high"}),
    "timeout as text": build_sums_case(parameters={"timeout": "soon"}),
    "reserved parameter": build_sums_case(parameters={"triton_custom": 1}),
    "not an image": build_colours_case(pack_bytes_elements(FILES[0], b"text")),
    "too few elements": build_colours_case(pack_bytes_elements(FILES[0])),
    "too many elements": build_colours_case(pack_bytes_elements(*FILES, *FILES)),
    "truncated element": build_colours_case(pack_bytes_elements(*FILES)[:-1]),
    "images with no batch": build_colours_case(pack_bytes_elements(*FILES), [2]),
    "input in memory": build_sums_case(
        a={"parameters": build_shared_memory_parameters(32)}, raw=[B]
    ),
    "output in memory": build_sums_case(
        outputs=[
            build_output("NEGATED", **build_shared_memory_parameters(64, 128)),
            build_output("SUM"),
        ]
    ),
    "only output in memory": build_sums_case(
        outputs=[build_output("SUM", **build_shared_memory_parameters(32, 192))]
    ),
    "input in unknown memory": build_sums_case(
        a={"parameters": build_shared_memory_parameters(32, region="other")}, raw=[B]
    ),
    "input past its memory": build_sums_case(
        a={"parameters": build_shared_memory_parameters(32, 240)}, raw=[B]
    ),
    "input of the wrong size in memory": build_sums_case(
        a={"parameters": build_shared_memory_parameters(16)}, raw=[B]
    ),
    "memory with no size": build_sums_case(
        a={"parameters": {"shared_memory_region": "memory"}}, raw=[B]
    ),
    "negative offset": build_sums_case(
        a={"parameters": build_shared_memory_parameters(32, -4)}, raw=[B]
    ),
    "output in unknown memory": build_sums_case(
        outputs=[build_output("SUM", **build_shared_memory_parameters(32, region="other"))]
    ),
    "output past its memory": build_sums_case(
        outputs=[build_output("SUM", **build_shared_memory_parameters(32, 240))]
    ),
    "output larger than its memory": build_sums_case(
        outputs=[build_output("SUM", **build_shared_memory_parameters(16, 128))]
    ),
    "classification in memory": build_sums_case(
        outputs=[build_output("SUM", classification=1, **build_shared_memory_parameters(64))]
    ),
}


def build_contents(**fields):
    return {"contents": fields}


FLOATS, INTEGERS = build_contents(fp32_contents=A.ravel()), build_contents(int_contents=B.ravel())
GRPC_INFERENCES = {
    "typed contents": build_sums_case(FLOATS, INTEGERS, raw=[]),
    "typed images": build_colours_case(None, **build_contents(bytes_contents=FILES)),
    "too few typed images": build_colours_case(None, **build_contents(bytes_contents=FILES[:1])),
    "typed and raw": build_sums_case(FLOATS, raw=[B]),
    "typed in the wrong field": build_sums_case(FLOATS, FLOATS, raw=[]),
    "too few typed elements": build_sums_case(FLOATS, build_contents(int_contents=[1]), raw=[]),
    "too few raw entries": build_sums_case(raw=[A]),
    "too many raw entries": build_sums_case(raw=[A, B, B]),
    "no contents": build_sums_case(raw=[]),
    "no model name": build_sums_case(model_name=""),
}


def build_json_case(a=None, b=None, **fields):
    case = build_sums_case(
        {"data": A.ravel().tolist()} | (a or {}), {"data": B.ravel().tolist()} | (b or {})
    )
    return "/v2/models/sums/infer", {"inputs": case["inputs"], **fields}


def build_compressed_request(encoding, compress):
    path, body, headers = build_rest_request(build_sums_case())
    return path, compress(body), headers | {"Content-Encoding": encoding}


INFER_PATH, BINARY_BODY, BINARY_HEADERS = build_rest_request(build_sums_case())
REST_INFERENCES = {
    "JSON": build_json_case(),
    "nested JSON": build_json_case({"data": A.tolist()}),
    "integers for floats": build_json_case({"data": B.tolist()}),
    "floats for integers": build_json_case(b={"data": A.tolist()}),
    "text in JSON": build_json_case({"data": ["1"] * 8}),
    "null in JSON": build_json_case({"data": [None] * 8}),
    "integer out of range": build_json_case(b={"data": [2**40] * 8}),
    "too little JSON": build_json_case({"data": [1.0]}),
    "too much JSON": build_json_case({"data": [1.0] * 9}),
    "data that is no list": build_json_case({"data": 1.0}),
    "shape as text": build_json_case({"shape": "2, 4"}),
    "id as a number": build_json_case(id=5),
    "outputs as text": build_json_case(outputs="SUM"),
    "unknown field": build_json_case(other=1),
    "no data": (INFER_PATH, {"inputs": build_sums_case()["inputs"]}),
    "no inputs field": (INFER_PATH, {}),
    "not JSON": (INFER_PATH, b"{"),
    "not an object": (INFER_PATH, b"[]"),
    "no body": (INFER_PATH, b""),
    "binary outputs": build_rest_request(build_types_case(), binary_data_output=True),
    "one binary output": build_json_case(
        outputs=[build_output("SUM", binary_data=True), build_output("NEGATED")]
    ),
    "all but one output binary": build_json_case(
        outputs=[build_output("SUM", binary_data=False), build_output("NEGATED")],
        parameters={"binary_data_output": True},
    ),
    "binary classes": build_json_case(
        outputs=[build_output("SUM", binary_data=True, classification=2)]
    ),
    "truncated binary data": (INFER_PATH, BINARY_BODY[:-1], BINARY_HEADERS),
    "binary left over": (INFER_PATH, BINARY_BODY + b"\0", BINARY_HEADERS),
    "header past the body": (INFER_PATH, BINARY_BODY, {"Inference-Header-Content-Length": 10**6}),
    "header length as text": (INFER_PATH, BINARY_BODY, {"Inference-Header-Content-Length": "some"}),
    "only an image": ("/v2/models/colours/infer", FILES[0], {"Inference-Header-Content-Length": 0}),
    "only a tensor": (
        "/v2/models/negate/infer",
        A.tobytes()[:24],
        {"Inference-Header-Content-Length": 0},
    ),
    "only one of two tensors": (INFER_PATH, A.tobytes(), {"Inference-Header-Content-Length": 0}),
    "gzip": build_compressed_request("gzip", gzip.compress),
    "deflate": build_compressed_request("deflate", zlib.compress),
    "broken gzip": build_compressed_request("gzip", bytes),
}


def generate_model_calls(method, path):
    for case, name, version in [
        ("", "sums", ""),
        (" of a version", "sums", "1"),
        (" with no batch", "negate", ""),
        (" with a format", "planes", ""),
        (" of an unknown model", "other", ""),
        (" of an unknown version", "sums", "3"),
    ]:
        model = f"/v2/models/{name}" + (f"/versions/{version}" if version else "")
        yield method + case, (method, {"name": name, "version": version}, model + path, None)


def build_register_call(name, key, offset=0, size=MEMORY_BYTES):
    fields = {"key": key, "offset": offset, "byte_size": size}
    path = f"/v2/systemsharedmemory/region/{name}/register"
    return "SystemSharedMemoryRegister", {"name": name, **fields}, path, fields


def build_region_call(kind, action, name=""):
    path = f"/v2/{kind.lower()}sharedmemory{name and f'/region/{name}'}/{action.lower()}"
    return f"{kind}SharedMemory{action}", {"name": name}, path, None if action == "Status" else b""


def build_repository_call(action, name):
    path = f"/v2/repository/models/{name}/{action.lower()}"
    return f"RepositoryModel{action}", {"model_name": name}, path, b""


def build_control_calls(key):
    """Map each case to its gRPC method and request, and its REST path and body (None for GET)."""
    index = "RepositoryIndex", {}, "/v2/repository/index", b""
    negate_ready = "ModelReady", {"name": "negate"}, "/v2/models/negate/ready", None
    return {
        "ServerLive": ("ServerLive", {}, "/v2/health/live", None),
        "ServerReady": ("ServerReady", {}, "/v2/health/ready", None),
        "ServerMetadata": ("ServerMetadata", {}, "/v2", None),
        **dict(generate_model_calls("ModelReady", "/ready")),
        **dict(generate_model_calls("ModelMetadata", "")),
        **dict(generate_model_calls("ModelConfig", "/config")),
        **dict(generate_model_calls("ModelStatistics", "/stats")),
        "ModelStatistics of all": ("ModelStatistics", {}, "/v2/models/stats", None),
        "TraceSetting": ("TraceSetting", {}, "/v2/trace/setting", None),
        "LogSettings": ("LogSettings", {}, "/v2/logging", None),
        "index": index,
        "unload": build_repository_call("Unload", "negate"),
        "unloaded model": negate_ready,
        "metadata of an unloaded model": (
            "ModelMetadata",
            {"name": "negate"},
            "/v2/models/negate",
            None,
        ),
        "index of ready models": ("RepositoryIndex", {"ready": True}, index[2], {"ready": True}),
        "index after unloading": index,
        "unload again": build_repository_call("Unload", "negate"),
        "unload an unknown model": build_repository_call("Unload", "other"),
        "load": build_repository_call("Load", "negate"),
        "loaded model": negate_ready,
        "load again": build_repository_call("Load", "negate"),
        "load an unknown model": build_repository_call("Load", "other"),
        # Triton is unreliable when two regions have the same key.
        "unregister all at first": build_region_call("System", "Unregister"),
        "register an unknown key": build_register_call("part", f"{key}-other"),
        "register past the end": build_register_call("part", key, 1),
        "register within a page": build_register_call("part", key, 64, 32),
        "unregister within a page": build_region_call("System", "Unregister", "part"),
        "register": build_register_call("part", key, 0, 32),
        "register again": build_register_call("part", key),
        "one region": build_region_call("System", "Status", "part"),
        "all regions": build_region_call("System", "Status"),
        "unknown region": build_region_call("System", "Status", "other"),
        "no CUDA regions": build_region_call("Cuda", "Status"),
        "region of the other kind": build_region_call("Cuda", "Status", "part"),
        "unregister every CUDA region": build_region_call("Cuda", "Unregister"),
        "unregister as the other kind": build_region_call("Cuda", "Unregister", "part"),
        "remaining regions": build_region_call("System", "Status"),
        "unregister": build_region_call("System", "Unregister", "part"),
        "unregister again": build_region_call("System", "Unregister", "part"),
        "unregister all": build_region_call("System", "Unregister"),
        "no regions": build_region_call("System", "Status"),
    }
