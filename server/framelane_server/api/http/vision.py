"""The plain HTTP API under /v1: image files in, and the native API's results out as JSON."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
from aiohttp import web

from framelane.serialization import serialize_result
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.http import bodies
from framelane_server.api.http.forms import parse_upload
from framelane_server.api.http.options import parse_options
from framelane_server.api.http.routes import Route
from framelane_server.api.vision import write_results
from framelane_server.common.config import MIB
from framelane_server.common.errors import FramelaneError, InvalidInputError, quote_text
from framelane_server.frames.layout import FrameSource
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.service import InferenceService, require_image_model
from framelane_server.model import ImageModelInfo, ModelInfo

MODELS_PATH, INFER_PATH = "/v1/models", "/v1/models/{model}/infer"
_JSON_BYTES_PER_MESSAGE_BYTE = 5


class VisionRoutes:
    def __init__(self, service: InferenceService, grpc_port: int) -> None:
        self._service, self._grpc_port = service, grpc_port
        self.routes = [
            Route("ListModels", "GET", MODELS_PATH, self._list_models),
            Route("Infer", "POST", INFER_PATH, self._infer),
        ]

    async def _list_models(self, request: web.Request, _: CallContext) -> web.Response:
        for key in request.query:
            raise InvalidInputError(
                f"unknown query parameter {quote_text(key)}; this path has none"
            )
        errors = [
            {"name": _escape_text(e.name), "version": e.version, "error": _escape_text(e.message)}
            for e in self._service.control.get_load_errors()
        ]
        models = list(map(_describe_model, self._service.models.values()))
        content = {"models": models, "load_errors": errors, "grpc_port": self._grpc_port}
        return bodies.create_response(request, msgspec.json.encode(content), "application/json")

    async def _infer(self, request: web.Request, context: CallContext) -> web.Response:
        service, options = self._service, parse_options(request.query)
        max_bytes = service.config.max_request_mib * MIB
        body = await bodies.read_body(request, max_bytes, "--max-request-mib")
        content_type = request.headers.get("Content-Type", "")
        with bodies.retain_bytes(request, len(body)):
            files = await parse_upload(content_type, body, service.check_frame_count)
        model = service.get_model(request.match_info["model"], options.pop("version", 0))
        model = require_image_model(model)
        options["include_logits"] = options.pop("logits", False)
        inference = service.create_request(context, model, **options)
        context.message_bytes = len(body)
        frames = [
            FrameSource((data,), None, ()) if data else InvalidInputError("the file is empty")
            for _, data in files
        ]
        names = [file.name for file in files]
        results = await service.infer_frames(context, model, inference, frames)
        del body, files, frames
        response = pb.InferResponse(version=model.version)
        await write_results(response.results.add, model, inference, results)
        byte_count = _JSON_BYTES_PER_MESSAGE_BYTE * response.ByteSize()
        data = await bodies.convert_json(
            request, byte_count, byte_count, _encode_response, model.name, response, names
        )
        http_response = bodies.create_response(request, data, "application/json")
        if len(results) == 1 and isinstance(results[0], FramelaneError):
            http_response.set_status(bodies.get_http_status(results[0]))
        return http_response


def _encode_response(name: str, response: pb.InferResponse, files: Sequence[str | None]) -> bytes:
    """A request whose only file failed has that error too, like any other failed request."""
    records = [
        serialize_result(result) if file is None else {"file": file, **serialize_result(result)}
        for file, result in zip(files, response.results, strict=True)
    ]
    content = {"model": name, "version": response.version, "results": records}
    if len(records) == 1 and "error" in records[0]:
        content["error"] = records[0]["error"]
    return msgspec.json.encode(content)


def _describe_model(versions: Sequence[ModelInfo]) -> dict[str, object]:
    model = versions[-1]
    image_model = model if isinstance(model, ImageModelInfo) else None
    return {
        "name": model.name,
        "task": image_model.task.name if image_model else "tensors",
        "accepts_images": image_model is not None,
        "versions": [each.version for each in versions],
        "labels": image_model.labels if image_model else (),
    }


def _escape_text(text: str) -> str:
    """A directory's name may not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()
