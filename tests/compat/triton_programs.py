"""Typical tritonclient programs. Usage: PROGRAM grpc|http ADDRESS PNG

They run in tritonclient's environment, against the models of `repository.py`.
"""

import asyncio
import importlib
import os
import queue
import sys
from pathlib import Path

import numpy as np
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

PROGRAM, PROTOCOL, ADDRESS, PNG = sys.argv[1:]
GRPC = PROTOCOL == "grpc"
AS_JSON = {"as_json": True} if GRPC else {}
triton = importlib.import_module(f"tritonclient.{PROTOCOL}")

A = np.array([[0.5, 3.25, -1, 2], [4, 0.125, 0, 9]], "f4")
B = np.array([[1, 2, 3, 4], [7, -6, 5, 0]], "i4")
FILES = np.array([[Path(PNG).read_bytes()]] * 2, object)  # Solid (10, 200, 30).


def create_client():
    """Return a client with a dedicated connection, which may reach any front end."""
    options = {"channel_args": [("grpc.use_local_subchannel_pool", 1)]} if GRPC else {}
    return triton.InferenceServerClient(ADDRESS, **options)


def build_input(name, array, **options):
    tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array, **options)


def build_sums_inputs(a=A):
    return [build_input("A", a), build_input("B", B)]


def get_call_status(call, *arguments):
    try:
        call(*arguments)
    except InferenceServerException as error:
        return error.status()
    return "OK"


def check_metadata():
    client = create_client()
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("sums", "1")
    assert not client.is_model_ready("other")
    assert "statistics" in client.get_server_metadata(**AS_JSON)["extensions"]
    assert client.get_model_metadata("sums", **AS_JSON)["versions"] == ["1", "2"]
    config = client.get_model_config("sums", **AS_JSON)
    assert config.get("config", config)["max_batch_size"] == 8
    assert get_call_status(client.get_trace_settings) in ("StatusCode.UNIMPLEMENTED", "501")
    assert get_call_status(client.get_log_settings) in ("StatusCode.UNIMPLEMENTED", "501")


def check_infer():
    client = create_client()
    result = client.infer(
        "sums", build_sums_inputs(), request_id="request-1", priority=1, timeout=60_000_000
    )
    assert result.get_response(**AS_JSON)["id"] == "request-1"
    assert np.array_equal(result.as_numpy("SUM"), 2 * (A + B))
    assert np.array_equal(result.as_numpy("NEGATED"), -B)
    assert np.array_equal(client.infer("sums", build_sums_inputs(), "1").as_numpy("SUM"), A + B)

    class_outputs = [triton.InferRequestedOutput("SUM", class_count=1)]
    result = client.infer("sums", build_sums_inputs(), outputs=class_outputs)
    assert result.as_numpy("SUM").tolist() == [[b"12.000000:3"], [b"22.000000:0:zero"]]
    assert result.as_numpy("NEGATED") is None

    for algorithm in ("gzip", "deflate"):
        keys = ["compression"] if GRPC else ["request_compression", "response_compression"]
        options = {f"{key}_algorithm": algorithm for key in keys}
        result = client.infer("colours", [build_input("IMAGE", FILES)], **options)
        assert result.as_numpy("CLASSES").tolist() == [[1, 2, 0]] * 2
        assert result.as_numpy("SCORES").tolist() == [[200, 30, 10]] * 2

    if not GRPC:
        inputs = [build_input("A", A, binary_data=False), build_input("B", B)]
        outputs = [triton.InferRequestedOutput("SUM", binary_data=False)]
        result = client.async_infer("sums", inputs, outputs=outputs).get_result()
        assert np.array_equal(result.as_numpy("SUM"), 2 * (A + B))
    assert get_call_status(client.infer, "other", build_sums_inputs()) in (
        "StatusCode.NOT_FOUND",
        "404",
    )


def check_stream():
    responses, client = queue.Queue(), create_client()
    client.start_stream(lambda result, error: responses.put(error or result))
    for index in range(300):
        inputs = build_sums_inputs(A + index)[: 1 if index == 7 else 2]
        client.async_stream_infer("sums", inputs, enable_empty_final_response=True)
    for index in range(300):
        response = responses.get(timeout=60)
        if index == 7:
            assert "B is missing" in response.message()
        else:
            assert np.array_equal(response.as_numpy("SUM"), 2 * (A + index + B))
            assert response.get_response().parameters["triton_final_response"].bool_param
    client.stop_stream()


async def check_aio():
    module = importlib.import_module(f"tritonclient.{PROTOCOL}.aio")
    async with module.InferenceServerClient(ADDRESS) as client:
        assert await client.is_model_ready("sums")
        results = await asyncio.gather(
            *(client.infer("sums", build_sums_inputs(A + n)) for n in range(50))
        )
        if GRPC:

            async def generate_requests():
                for n in range(50, 100):
                    yield {"model_name": "sums", "inputs": build_sums_inputs(A + n)}

            results += [result async for result, _ in client.stream_infer(generate_requests())]
    assert len(results) == (100 if GRPC else 50)
    for n, result in enumerate(results):
        assert np.array_equal(result.as_numpy("SUM"), 2 * (A + n + B))


def check_statistics():
    def fetch_counts():
        (stats,) = create_client().get_inference_statistics("sums", "2", **AS_JSON)["model_stats"]
        parts = (stats["inference_stats"][part] for part in ("success", "queue", "compute_infer"))
        numbers = [stats.get("inference_count", 0), *(part.get("count", 0) for part in parts)]
        return np.array(numbers, int)

    before = fetch_counts()
    for _ in range(12):
        create_client().infer("sums", build_sums_inputs())
    assert (fetch_counts() - before).tolist() == [24, 12, 12, 12]


def check_load_and_unload():
    def fetch_states():
        index = create_client().get_model_repository_index(**AS_JSON)
        return {m["name"]: m["state"] for m in (index["models"] if GRPC else index)}

    clients, x = [create_client() for _ in range(12)], [build_input("X", A[:, :3])]
    clients[0].unload_model("negate")
    assert fetch_states()["negate"] == "UNAVAILABLE"
    assert not any(client.is_model_ready("negate") for client in clients)
    assert "OK" not in {get_call_status(client.infer, "negate", x) for client in clients}
    clients[1].load_model("negate")
    assert set(fetch_states().values()) == {"READY"}
    for client in clients:
        assert np.array_equal(client.infer("negate", x).as_numpy("Y"), -A[:, :3])


def check_system_memory():
    key, clients = f"/framelane-test-{os.getpid()}", [create_client() for _ in range(12)]
    memory = shared_memory.create_shared_memory_region("region", key, 4096)
    try:
        clients[0].register_system_shared_memory("region", key, 4096)
        a = triton.InferInput("A", [2, 4], "FP32").set_shared_memory("region", A.nbytes)
        sum_output = triton.InferRequestedOutput("SUM")
        sum_output.set_shared_memory("region", 100, 1024)
        for n, client in enumerate(clients):
            assert key in str(client.get_system_shared_memory_status())
            shared_memory.set_shared_memory_region(memory, [A + n])
            result = client.infer("sums", [a, build_input("B", B)], outputs=[sum_output])
            assert np.array_equal(
                shared_memory.get_contents_as_numpy(memory, np.float32, A.shape, 1024),
                2 * (A + n + B),
            )
        metadata = result.get_output("SUM")
        assert list(metadata.shape if GRPC else metadata["shape"]) == [2, 4]
        clients[1].unregister_system_shared_memory()
        for client in clients:
            status = get_call_status(client.infer, "sums", [a, build_input("B", B)])
            assert status in ("StatusCode.NOT_FOUND", "404")
    finally:
        shared_memory.destroy_shared_memory_region(memory)


if asyncio.iscoroutine(result := globals()[f"check_{PROGRAM}"]()):
    asyncio.run(result)
print("passed")
