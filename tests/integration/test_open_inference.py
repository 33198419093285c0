"""The Open Inference Protocol over gRPC. tests/compat compares it with Triton."""

import base64
import importlib.metadata

import grpc
import numpy as np
import pytest
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st

from framelane import Client
from framelane_proto.inference import inference_pb2 as pb
from framelane_proto.inference import model_config_pb2 as config_pb
from framelane_server.api.open_inference.inference import parse_infer_request
from tests.compat import cases
from tests.compat.repository import write_colours_model, write_repository
from tests.integration.test_triton_models import (
    FULL_CONFIG,
    create_scalar_graph,
    write_triton_model,
)
from tests.support.harness import Server
from tests.support.inference_calls import (
    build_grpc_request,
    build_image_case,
    build_input,
    build_output,
    build_rest_request,
    build_shared_memory_parameters,
    create_inference_stub,
    create_solid_png,
    get_rpc_error,
    pack_bytes_elements,
    parse_output_arrays,
    send_http_request,
)
from tests.support.model_directories import write_detection_model, write_embedding_model

FILES = [
    create_solid_png((200, 100, 50)),
    create_solid_png((1, 2, 3), (40, 30)),
    create_solid_png((10, 30, 20)),
]
MEANS = [[200, 100, 50], [1, 2, 3], [10, 30, 20]]
SCALAR_CONFIG = 'input [ { name: "scores" dims: 4 }, { name: "limit" dims: 1 } ]'
TIMESTAMP_VERSION = "202701091630"


def build_image_request(files=FILES, model="colours", **fields):
    return build_grpc_request(build_image_case(model, files, **fields))


@pytest.fixture(scope="module")
def repository_server(tmp_path_factory):
    root = write_repository(tmp_path_factory.mktemp("repository"))
    write_embedding_model(root / "embedder")
    write_detection_model(root / "detector", "yolov8", detection="max_detections = 30")
    with (write_colours_model(root / "renamed") / "model.toml").open("a") as file:
        file.write('[tensor_names]\nIMAGE = "pixels"\nLOGITS = "OUTPUT"\n')
    write_triton_model(root / "net", FULL_CONFIG)
    write_triton_model(root / "scalar", SCALAR_CONFIG, create_scalar_graph())
    (root / "scalar/3").rename(root / "scalar" / TIMESTAMP_VERSION)
    with Server(root, "--allow-shared-memory", "--allow-model-control", "--http-port", 0) as server:
        yield server


@pytest.fixture(scope="module")
def stub(repository_server):
    return create_inference_stub(repository_server)


def test_server_health_and_metadata(stub):
    assert stub.ServerLive(pb.ServerLiveRequest()).live
    assert stub.ServerReady(pb.ServerReadyRequest()).ready
    metadata = stub.ServerMetadata(pb.ServerMetadataRequest())
    assert metadata.name == "framelane"
    assert metadata.version == importlib.metadata.version("framelane")
    assert {"classification", "statistics", "system_shared_memory"} < set(metadata.extensions)


@pytest.mark.parametrize(
    ("name", "version", "ready"),
    [("sums", "", True), ("sums", "1", True), ("sums", "3", False), ("other", "", False)],
)
def test_model_ready(stub, name, version, ready):
    assert stub.ModelReady(pb.ModelReadyRequest(name=name, version=version)).ready == ready


@pytest.mark.parametrize(
    ("model", "tensors"),
    [
        ("colours", "IMAGE BYTES 1; CLASSES INT32 3; SCORES FP32 3"),
        ("embedder", "IMAGE BYTES 1; EMBEDDING FP32 48"),
        ("detector", "IMAGE BYTES 1; CLASSES INT32 30; SCORES FP32 30; BOXES FP32 30 4"),
        ("renamed", "pixels BYTES 1; OUTPUT FP32 3"),
        ("sums", "A FP32 4; B INT32 4; SUM FP32 4; NEGATED INT32 4"),
    ],
)
def test_metadata_and_config_list_the_same_tensors(stub, model, tensors):
    rows = map(str.split, tensors.split(";"))
    expected = [(name, datatype, list(map(int, sizes))) for name, datatype, *sizes in rows]
    metadata = stub.ModelMetadata(pb.ModelMetadataRequest(name=model))
    listed = [*metadata.inputs, *metadata.outputs]
    assert [(t.name, t.datatype, t.shape[1:]) for t in listed] == expected
    assert {t.shape[0] for t in listed} == {-1}
    config = stub.ModelConfig(pb.ModelConfigRequest(name=model)).config
    assert config.max_batch_size == (8 if model == "sums" else 16_384)
    assert [
        (t.name, config_pb.DataType.Name(t.data_type)[5:].replace("STRING", "BYTES"), t.dims)
        for t in (*config.input, *config.output)
    ] == expected


def test_model_config_returns_all_of_config_pbtxt(repository_server, stub):
    expected = text_format.Parse(FULL_CONFIG, config_pb.ModelConfig(backend="framelane"))
    assert stub.ModelConfig(pb.ModelConfigRequest(name="net")).config == expected
    fields = send_http_request(repository_server.rest_address, "/v2/models/net/config").json
    assert json_format.ParseDict(fields, config_pb.ModelConfig()) == expected
    assert fields["parameters"] == {"intra_op_thread_count": {"string_value": "1"}}


def test_model_config_fills_in_omitted_settings(stub):
    config = stub.ModelConfig(pb.ModelConfigRequest(name="scalar")).config
    assert config.name == "scalar"
    assert [(each.name, each.data_type, each.dims) for each in (*config.input, *config.output)] == [
        ("scores", config_pb.TYPE_FP32, [4]),
        ("limit", config_pb.TYPE_FP32, [1]),
        ("mask", config_pb.TYPE_BOOL, [4]),
        ("y", config_pb.TYPE_FP32, []),
    ]


def test_a_scalar_input_is_served_under_a_64_bit_version(repository_server, stub):
    scores, limit = np.arange(4, dtype="f4"), np.float32([1.5])
    fields = {"model_name": "scalar", "model_version": TIMESTAMP_VERSION, "raw": [scores, limit]}
    fields["inputs"] = [build_input("scores", "FP32", [4]), build_input("limit", "FP32", [1])]
    response = stub.ModelInfer(build_grpc_request(fields))
    assert response.model_version == TIMESTAMP_VERSION
    assert parse_output_arrays(response)["mask"].tolist() == (scores > limit).tolist()
    rest_response = send_http_request(
        repository_server.rest_address, *build_rest_request(fields)
    ).json
    assert rest_response["model_version"] == TIMESTAMP_VERSION
    assert rest_response["outputs"][0]["data"] == (scores > limit).tolist()
    (statistics,) = stub.ModelStatistics(pb.ModelStatisticsRequest(name="scalar")).model_stats
    assert (statistics.version, statistics.inference_count) == (TIMESTAMP_VERSION, 2)


@pytest.mark.parametrize("body_format", ["file", "json"])
def test_classification_in_the_query_keeps_the_boxes(repository_server, stub, body_format):
    expected = parse_output_arrays(
        stub.ModelInfer(build_image_request(FILES[:1], "detector", parameters={"top_k": 3}))
    )
    image = build_input("IMAGE", "BYTES", [1, 1], data=[base64.b64encode(FILES[0]).decode()])
    body = FILES[0] if body_format == "file" else {"inputs": [image]}
    response = send_http_request(
        repository_server.rest_address, "/v2/models/detector/infer?classification=3", body
    )
    scores, boxes = response.json["outputs"]
    assert scores["data"] == [
        f"{score:f}:{index}:class {index}"
        for score, index in zip(expected["SCORES"][0], expected["CLASSES"][0], strict=True)
    ]
    assert (boxes["name"], boxes["data"]) == ("BOXES", expected["BOXES"].ravel().tolist())


@pytest.mark.parametrize(
    ("name", "version", "expected_text"),
    [("other", "", "there are: "), ("é" * 50_000, "", "there are"), ("colours", "2", "only 1")],
    ids=["name", "long name", "version"],
)
def test_an_unknown_model_is_not_found(stub, name, version, expected_text):
    for method, message in (
        (stub.ModelMetadata, pb.ModelMetadataRequest(name=name, version=version)),
        (stub.ModelConfig, pb.ModelConfigRequest(name=name, version=version)),
        (stub.ModelInfer, build_image_request(model=name, model_version=version)),
    ):
        code, details = get_rpc_error(method, message)
        assert code == StatusCode.NOT_FOUND
        assert expected_text in details


PADDED_FILES = b"".join(file.ljust(200, b"\0") for file in FILES)
UINT8 = {"datatype": "UINT8", "shape": [3, 200]}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"raw": [], "image": {"contents": {"bytes_contents": FILES}}},
        {"raw": [PADDED_FILES], "image": UINT8},
        {"raw": [], "image": UINT8 | {"contents": {"uint_contents": list(PADDED_FILES)}}},
    ],
    ids=["raw", "typed", "padded", "typed and padded"],
)
def test_images_may_be_raw_typed_or_padded(stub, fields):
    response = stub.ModelInfer(
        build_image_request(id="request-1", **fields), compression=grpc.Compression.Gzip
    )
    assert (response.model_name, response.model_version, response.id) == (
        "colours",
        "1",
        "request-1",
    )
    assert {name: array.tolist() for name, array in parse_output_arrays(response).items()} == {
        "CLASSES": [[0, 1, 2], [2, 1, 0], [1, 2, 0]],
        "SCORES": [sorted(row, reverse=True) for row in MEANS],
    }


def test_embeddings_and_detections_match_the_native_api(repository_server, stub):
    with Client(repository_server.address) as client:
        embeddings = [result.embedding for result in client.infer(FILES, "embedder")]
        results = client.infer(FILES, "detector", min_score=0.8, top_k=20)
    outputs = parse_output_arrays(stub.ModelInfer(build_image_request(model="embedder")))
    np.testing.assert_array_equal(outputs["EMBEDDING"], embeddings)

    parameters = {"min_score": 0.8, "top_k": 20}
    outputs = parse_output_arrays(
        stub.ModelInfer(build_image_request(model="detector", parameters=parameters))
    )
    assert outputs["BOXES"].shape == (3, 20, 4)
    for result, classes, scores, boxes in zip(results, *outputs.values(), strict=True):
        count = len(result.detections)
        assert 0 < count < 20
        assert classes.tolist() == [d.index for d in result.detections] + [-1] * (20 - count)
        np.testing.assert_allclose(scores[:count], [d.score for d in result.detections], 1e-5)
        np.testing.assert_allclose(boxes[:count], [d.box for d in result.detections], atol=1e-3)


def test_requested_outputs_are_returned_in_order(stub):
    names = ["LOGITS", "CLASSES", "means"]
    outputs = parse_output_arrays(
        stub.ModelInfer(build_image_request(outputs=map(build_output, names)))
    )
    assert list(outputs) == names
    assert outputs["LOGITS"].tolist() == outputs["means"].tolist() == MEANS


@pytest.mark.parametrize("name", ["SCORES", "LOGITS", "means"])
def test_classification_gives_each_class_its_own_index_and_label(stub, name):
    outputs = parse_output_arrays(
        stub.ModelInfer(
            build_image_request(FILES[1:], outputs=[build_output(name, classification=2)])
        )
    )
    assert list(outputs) == [name]
    assert outputs[name].tolist() == [
        ["3.000000:2:blue", "2.000000:1:green"],
        ["30.000000:1:green", "20.000000:2:blue"],
    ]


def test_classification_of_scores_is_not_limited_to_five(server):
    message = build_image_request(model="tiny", outputs=[build_output("SCORES", classification=8)])
    outputs = parse_output_arrays(create_inference_stub(server).ModelInfer(message))
    assert outputs["SCORES"].shape == (3, 8)


def test_classification_of_a_large_output(stub):
    message = build_grpc_request(
        cases.build_negate_case([5000, 3], outputs=[build_output("Y", classification=2)])
    )
    outputs = parse_output_arrays(stub.ModelInfer(message))
    assert outputs["Y"].tolist() == ["-1.000000:0", "-2.000000:1"]


def test_an_image_model_accepts_network_input_tensors(stub):
    pixels = np.arange(18, dtype="f4").reshape(6, 3, 1, 1) * np.ones((8, 8), "f4")
    inputs = [build_input("pixels", "FP32", pixels.shape)]
    for model in ("colours", "renamed"):  # The second also names its file input `pixels`.
        case = {"model_name": model, "inputs": inputs, "raw": [pixels]}
        outputs = parse_output_arrays(stub.ModelInfer(build_grpc_request(case)))
        np.testing.assert_array_equal(outputs["means"], pixels[:, :, 0, 0])
    outputs = parse_output_arrays(
        stub.ModelInfer(build_image_request(model="renamed", image={"name": "pixels"}))
    )
    assert {name: array.tolist() for name, array in outputs.items()} == {"OUTPUT": MEANS}


def test_tensor_model_inputs_may_be_raw_or_typed(stub):
    for case in (cases.build_sums_case(), cases.GRPC_INFERENCES["typed contents"]):
        outputs = parse_output_arrays(stub.ModelInfer(build_grpc_request(case)))
        np.testing.assert_array_equal(outputs["SUM"], 2 * (cases.A + cases.B))
        np.testing.assert_array_equal(outputs["NEGATED"], -cases.B)


@pytest.mark.parametrize(
    ("invalid_file", "cause"),
    [(b"", "empty"), (b"some text", "not an image"), (FILES[1][:50], "truncated")],
)
def test_one_invalid_image_fails_the_call_with_its_index(stub, invalid_file, cause):
    code, details = get_rpc_error(
        stub.ModelInfer, build_image_request([*FILES[:2], invalid_file, FILES[2]])
    )
    assert code == StatusCode.INVALID_ARGUMENT
    assert details.startswith("image 2: ")
    assert cause in details


TYPED_CONTENTS = {"contents": {"bytes_contents": FILES[:2]}}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"inputs": []}, "missing"),
        ({"image": {"name": "input"}}, "image files as IMAGE, or the network's own pixels"),
        ({"image": {"datatype": "FP32"}}, "BYTES or UINT8, not 'FP32'"),
        ({"image": {"shape": []}}, "[N, 1], not []"),
        ({"image": {"shape": [3]}}, "[N, 1], not [3]"),
        ({"image": {"shape": [1, 3]}}, "[N, 1], not [1, 3]"),
        ({"image": {"shape": [0, 1]}}, "[N, 1], not [0, 1]"),
        ({"image": {"shape": [2**62, 1]}}, "the limit is"),
        ({"image": {"shape": [2, 1]}}, "not 2 elements"),
        ({"image": {"shape": [4, 1]}}, "not 4 elements"),
        ({"image": UINT8}, "takes 600 bytes"),
        ({"image": UINT8 | {"contents": {"uint_contents": [256]}}, "raw": []}, "from 0 to 255"),
        ({"image": {"parameters": {"shared_memory_region": 1}}}, "must be a string"),
        ({"raw": [pack_bytes_elements(*FILES)[:-1]]}, "not 3 elements"),
        ({"raw": [pack_bytes_elements(*FILES) + b"\0"]}, "not 3 elements"),
        ({"raw": [b"\xff" * 4]}, "not 3 elements"),
        ({"raw": []}, "needs 3 elements, and has 0"),
        ({"image": TYPED_CONTENTS}, "both contents and raw_input_contents"),
        ({"image": TYPED_CONTENTS, "raw": []}, "needs 3 elements, and has 2"),
        ({"image": {"contents": {"int_contents": [1]}}, "raw": []}, "belong in bytes_contents"),
        ({"outputs": [build_output("other")]}, "it has: CLASSES, SCORES, LOGITS, means"),
        ({"outputs": [build_output("SCORES")] * 1001}, "the limit is 1000"),
        ({"outputs": [build_output("SCORES", classification=0)]}, "at least 1"),
        ({"parameters": {"top_k": 101}}, "the limit is 100"),
        ({"parameters": {"priority": True}}, "must be an integer"),
        ({"parameters": {"triton_other": 1}}, "reserved"),
        ({"model_version": "9" * 5000}, "not an unsigned integer"),
    ],
)
def test_a_malformed_request_is_rejected_with_the_reason(stub, fields, expected_text):
    code, details = get_rpc_error(stub.ModelInfer, build_image_request(**fields))
    assert code == StatusCode.INVALID_ARGUMENT
    assert expected_text in details


def test_large_tensors_are_parsed_without_a_copy():
    message = build_grpc_request(
        cases.build_sums_case(raw=[bytes(70_000), b"", b"12"], id="a" * 512)
    )
    message.inputs[0].contents.bytes_contents.append(b"\1" * 600)
    request, raw, _ = parse_infer_request(data := message.SerializeToString())
    assert [view.obj is data for view in raw] == [True, False, False]
    request.raw_input_contents[:] = list(map(bytes, raw))
    assert request == message


LARGE_MESSAGE = build_grpc_request(
    cases.build_sums_case(raw=[bytes(70_000), b"", b"12"], id="a" * 200)
).SerializeToString()


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.integers(-12, 260), st.integers(0, 3), st.binary(max_size=6), st.booleans())
def test_parsing_matches_protobuf_for_any_message(offset, deleted_count, inserted, repeated):
    offset %= len(LARGE_MESSAGE) + 1
    data = (
        LARGE_MESSAGE[:offset]
        + inserted
        + LARGE_MESSAGE[offset + deleted_count :]
        + LARGE_MESSAGE * repeated
    )
    try:
        expected = pb.ModelInferRequest.FromString(data)
    except DecodeError:
        with pytest.raises((DecodeError, IndexError)):
            parse_infer_request(data)
    else:
        request, raw, _ = parse_infer_request(data)
        request.raw_input_contents[:] = list(map(bytes, raw))
        assert request == expected


def test_a_timeout_drops_a_request_that_has_not_run(stub):
    code, _ = get_rpc_error(stub.ModelInfer, build_image_request(parameters={"timeout": 1}))
    assert code == StatusCode.DEADLINE_EXCEEDED


def test_a_stream_responds_in_order_and_continues_after_an_error(stub):
    files = [create_solid_png((n, 0, 0)) if n % 50 else b"text" for n in range(200)]
    requests = (build_image_request([file], id=str(n)) for n, file in enumerate(files))
    responses = list(stub.ModelStreamInfer(requests))
    assert [r.infer_response.id for r in responses] == [str(n) for n in range(200)]
    for n, response in enumerate(responses):
        if n % 50:
            assert parse_output_arrays(response.infer_response)["SCORES"][0, 0] == n
        else:
            assert "not an image" in response.error_message


def test_statistics_count_requests_and_images(stub):
    def get_counts():
        (stats,) = stub.ModelStatistics(pb.ModelStatisticsRequest(name="embedder")).model_stats
        times = stats.inference_stats
        batched = sum(b.batch_size * b.compute_infer.count for b in stats.batch_stats)
        return np.array([stats.inference_count, batched, times.success.count, times.fail.count])

    before = get_counts()
    stub.ModelInfer(build_image_request(model="embedder"))
    get_rpc_error(stub.ModelInfer, build_image_request([b"text"], "embedder"))
    assert (get_counts() - before).tolist() == [3, 3, 1, 1]


def test_a_model_is_unloaded_and_loaded_but_never_uploaded(stub):
    def list_ready_models():
        return {m.name for m in stub.RepositoryIndex(pb.RepositoryIndexRequest(ready=True)).models}

    stub.RepositoryModelUnload(pb.RepositoryModelUnloadRequest(model_name="types"))
    assert "types" not in list_ready_models()
    load_with_config = pb.RepositoryModelLoadRequest(model_name="types", parameters={"config": {}})
    assert get_rpc_error(stub.RepositoryModelLoad, load_with_config)[0] == StatusCode.UNIMPLEMENTED
    stub.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name="types"))
    assert "types" in list_ready_models()


def test_a_disabled_or_unsupported_method_names_its_flag(tiny):
    with Server(tiny) as server:
        stub = create_inference_stub(server)
        for method in pb.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name:
            if "Memory" in method:
                expected = StatusCode.PERMISSION_DENIED, "--allow-shared-memory"
            elif method.startswith("RepositoryModel"):
                expected = StatusCode.PERMISSION_DENIED, "--allow-model-control"
            elif "Setting" in method:
                expected = StatusCode.UNIMPLEMENTED, "--otlp" if "Trace" in method else "--log"
            else:
                continue
            code, details = get_rpc_error(getattr(stub, method), getattr(pb, f"{method}Request")())
            assert (code, expected[1] in details) == (expected[0], True)
        for fields in (
            {"image": {"parameters": build_shared_memory_parameters(8)}},
            {"outputs": [build_output("SCORES", **build_shared_memory_parameters(8))]},
        ):
            code, _ = get_rpc_error(stub.ModelInfer, build_image_request(model="tiny", **fields))
            assert code == StatusCode.PERMISSION_DENIED
