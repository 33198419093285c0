"""The Open Inference Protocol over HTTP/1.1, for curl, `tritonclient.http` and KServe."""

from __future__ import annotations

import math

from aiohttp import web

from framelane_proto.inference import inference_pb2 as pb
from framelane_server.api.http import bodies
from framelane_server.api.http.routes import Route
from framelane_server.api.http.vision import INFER_PATH
from framelane_server.api.interceptor import PROBE_METHODS
from framelane_server.api.open_inference import rest_json
from framelane_server.api.open_inference.inference import run_inference
from framelane_server.api.open_inference.metadata import find_model
from framelane_server.api.open_inference.rest_query import apply_query, check_query
from framelane_server.api.open_inference.service import OpenInferenceService
from framelane_server.common.config import MIB
from framelane_server.common.errors import (
    InvalidInputError,
)
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.service import InferenceService

_MAX_CONTROL_BODY_BYTES = MIB  # For every method except ModelInfer.

# Path variables have the names of the request's fields. The first matching path is used.
_MODEL_PATHS = "/v2/models/{name}", "/v2/models/{name}/versions/{version:[0-9]+}"
_ROUTES = [
    ("ServerLive", "GET", ["/v2/health/live"]),
    ("ServerReady", "GET", ["/v2/health/ready"]),
    ("ServerMetadata", "GET", ["/v2", "/v2/"]),
    ("ModelInfer", "POST", [f"{path}/infer" for path in _MODEL_PATHS]),
    ("ModelStatistics", "GET", [f"{path}/stats" for path in ("/v2/models", *_MODEL_PATHS)]),
    ("ModelMetadata", "GET", _MODEL_PATHS),
    ("ModelReady", "GET", [f"{path}/ready" for path in _MODEL_PATHS]),
    ("ModelConfig", "GET", [f"{path}/config" for path in _MODEL_PATHS]),
    ("RepositoryIndex", "POST", ["/v2/repository/index"]),
    ("RepositoryModelLoad", "POST", ["/v2/repository/models/{model_name}/load"]),
    ("RepositoryModelUnload", "POST", ["/v2/repository/models/{model_name}/unload"]),
    ("TraceSetting", "*", ["/v2/trace/setting", "/v2/models/{name}/trace/setting"]),
    ("LogSettings", "*", ["/v2/logging"]),
    *(
        (f"{kind}SharedMemory{action}", verb, [f"/v2/{kind}sharedmemory{region}/{action}".lower()])
        for kind in ("System", "Cuda")
        for action, verb in (("Register", "POST"), ("Status", "GET"), ("Unregister", "POST"))
        for region in ("/region/{name}", "")
    ),
]


class OpenInferenceRoutes:
    def __init__(self, service: InferenceService) -> None:
        self._service, self._grpc_service = service, OpenInferenceService(service)
        self.routes = [
            Route(method, verb, path, self._handle_request)
            for method, verb, paths in _ROUTES
            for path in paths
        ]

    async def _handle_request(self, request: web.Request, context: CallContext) -> web.Response:
        if request.query_string and context.method not in PROBE_METHODS:
            check_query(context.method, request.query)
        handler = self._handle_infer if context.method == "ModelInfer" else self._handle_control
        return await handler(request, context)

    async def _handle_control(self, request: web.Request, context: CallContext) -> web.Response:
        method, fields = context.method, {}
        if request.method == "POST":
            body = await bodies.read_body(request, _MAX_CONTROL_BODY_BYTES)
            fields = rest_json.parse_json(body) if body else {}
        message = getattr(pb, f"{method}Request")()
        rest_json.convert_json_to_message(fields | dict(request.match_info), message)
        response = await getattr(self._grpc_service, method)(message, context)
        content = rest_json.convert_message_to_json(response)
        # Triton's clients read the status of a probe, and KServe's read its body.
        is_unready = method.endswith("Ready") and not content["ready"]
        return web.json_response(content, status=400 if is_unready else 200)

    async def _handle_infer(self, request: web.Request, context: CallContext) -> web.Response:
        service, max_bytes = self._service, self._service.config.max_request_mib * MIB
        name, version = request.match_info["name"], request.match_info.get("version", "")
        if request.content_type == "multipart/form-data":
            raise InvalidInputError(
                f"send the file as the body (curl --data-binary), or the form to {INFER_PATH}"
            )
        body = await bodies.read_body(request, max_bytes, "--max-request-mib")
        length_header = request.headers.get(rest_json.JSON_LENGTH_HEADER)
        if json_length := rest_json.get_json_length(length_header, body):
            inference = await bodies.convert_json(
                request, len(body), json_length, rest_json.decode_infer_request, body, json_length
            )
        else:
            model = find_model(service, name, version)
            inference = rest_json.decode_raw_request(body, model, length_header is not None)
        message = inference.request
        message.model_name, message.model_version = name, version
        if request.query_string:
            apply_query(message, find_model(service, name, version), request.query)
        result = await run_inference(service, inference, context)
        output_bytes = sum(4 * math.prod(output.shape) for output in result.outputs)
        data, json_length = await bodies.convert_json(
            request, output_bytes, output_bytes, rest_json.encode_infer_response, message, result
        )
        content_type = "application/octet-stream" if json_length else "application/json"
        response = bodies.create_response(request, data, content_type)
        if json_length:
            response.headers[rest_json.JSON_LENGTH_HEADER] = str(json_length)
        return response
