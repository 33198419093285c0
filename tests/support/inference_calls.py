"""Builds and sends Open Inference Protocol requests.

A case is a dictionary of a request's fields, with Python values as parameters and `raw` as the raw
contents. It converts to either a gRPC message or an HTTP request.
"""

import contextlib
import http.client
import io
import json
import struct
import uuid
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import pytest
from PIL import Image

from framelane_proto.inference import inference_pb2 as pb
from framelane_proto.inference.inference_pb2_grpc import GRPCInferenceServiceStub


def create_solid_png(colour, size=(8, 8)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def pack_bytes_elements(*files):
    return b"".join(struct.pack("<I", len(file)) + file for file in files)


def build_input(name, datatype, shape, **fields):
    return {"name": name, "datatype": datatype, "shape": list(shape), **fields}


def build_shared_memory_parameters(size, offset=0, region="memory"):
    return {
        "shared_memory_region": region,
        "shared_memory_byte_size": size,
        "shared_memory_offset": offset,
    }


def build_output(name, **parameters):
    return {"name": name, "parameters": parameters}


def build_grpc_request(case):
    def encode_parameters(fields):
        oneof = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
        parameters = fields.get("parameters", {})
        return fields | {"parameters": {key: {oneof[type(v)]: v} for key, v in parameters.items()}}

    fields = encode_parameters(case)
    fields["raw_input_contents"] = list(map(bytes, fields.pop("raw")))
    for key in ("inputs", "outputs"):
        fields[key] = list(map(encode_parameters, fields.get(key, [])))
    return pb.ModelInferRequest(**fields)


def build_rest_request(case, **parameters):
    """Return the path, the body and the headers."""
    fields = dict(case)
    path = f"/v2/models/{fields.pop('model_name')}"
    if "model_version" in fields:
        path += f"/versions/{fields.pop('model_version')}"
    raw = list(map(bytes, fields.pop("raw")))
    sizes = ({"parameters": {"binary_data_size": len(data)}} for data in raw)
    fields["inputs"] = [i if "parameters" in i else i | next(sizes) for i in fields["inputs"]]
    fields["parameters"] = fields.get("parameters", {}) | parameters
    header = json.dumps(fields).encode()
    return f"{path}/infer", header + b"".join(raw), {"Inference-Header-Content-Length": len(header)}


def build_image_case(model, files, image=None, **fields):
    inputs = [build_input("IMAGE", "BYTES", [len(files), 1]) | (image or {})]
    return {"model_name": model, "inputs": inputs, "raw": [pack_bytes_elements(*files)]} | fields


def create_inference_stub(server):
    return GRPCInferenceServiceStub(server.open_channel())


def parse_output_arrays(response):
    def parse_array(datatype, data):
        if datatype != "BYTES":
            return np.frombuffer(data, datatype.replace("FP", "float").lower())
        file, strings = io.BytesIO(data), []
        while length := file.read(4):
            strings.append(file.read(int.from_bytes(length, "little")).decode())
        return np.array(strings)

    return {
        output.name: parse_array(output.datatype, data).reshape(output.shape)
        for output, data in zip(response.outputs, response.raw_output_contents, strict=True)
        if data or 0 in output.shape
    }


def get_rpc_error(method, message):
    """Call `method`, which must fail, and return its status code and details."""
    with pytest.raises(grpc.RpcError) as raised:
        method(message)
    return raised.value.code(), raised.value.details()


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json_length(self):
        return int(self.headers.get("Inference-Header-Content-Length", len(self.body)))

    @property
    def json(self):
        return json.loads(self.body[: self.json_length])


def send_http_request(address, path, body=None, headers=None, tls=None):
    """Send a GET, or a POST if there is a `body`. `tls` is an `ssl.SSLContext`."""
    connection_class = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    options = {"context": tls} if tls else {}
    with contextlib.closing(connection_class(address, timeout=60, **options)) as client:
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        client.request("GET" if body is None else "POST", path, body, headers or {})
        response = client.getresponse()
        return HttpResponse(response.status, response.headers, response.read())


@contextlib.contextmanager
def create_shared_memory_file(data):
    """Yield the path of a temporary shared memory object. Its key is `/` plus its name."""
    path = Path("/dev/shm", f"framelane-test-{uuid.uuid4().hex}")
    path.write_bytes(data)
    try:
        yield path
    finally:
        path.unlink()
