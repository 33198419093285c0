"""The OpenAPI description of the plain HTTP API."""

from __future__ import annotations

from typing import Any

import msgspec

from framelane_server.api.http.options import InferOptions
from framelane_server.api.http.vision import INFER_PATH, MODELS_PATH
from framelane_server.tasks import TASKS

type Schema = dict[str, Any]

_STRING, _INTEGER, _NUMBER, _BOOLEAN = (
    {"type": name} for name in ("string", "integer", "number", "boolean")
)
_FILE = {"type": "string", "format": "binary"}


def _create_reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _create_array(items: Schema, description: str = "", length: int = 0) -> Schema:
    bounds = {"minItems": length, "maxItems": length} if length else {}
    return {"type": "array", "items": items, "description": description, **bounds}


def _create_map(values: Schema, description: str) -> Schema:
    return {"type": "object", "additionalProperties": values, "description": description}


def _create_object(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _create_schemas() -> Schema:
    scored = {"index": _INTEGER, "label": _STRING, "score": _NUMBER}
    size = _create_array(_INTEGER, "Height and width.", 2)
    steps = _create_map(_create_reference("Result"), "For an ensemble: each step's result.")
    counts = _create_array(_INTEGER, "Column-major run lengths, starting with the background.")
    run_classes = _create_array(_INTEGER, "The class index of each run, in row-major order.")
    return {
        "Class": _create_object(scored),
        "Detection": _create_object(
            scored | {"box": _create_array(_NUMBER, "Left, top, right and bottom, in pixels.", 4)},
            mask=_create_object(
                {"left": _INTEGER, "top": _INTEGER, "size": size, "counts": counts}
            ),
            keypoints=_create_array(_create_array(_NUMBER, "x, y and score.", 3)),
            oriented_box=_create_array(_NUMBER, "Centre x and y, width, height and radians.", 5),
            steps=steps,
        ),
        "Tensor": _create_object(
            {"dtype": _STRING, "shape": _create_array(_INTEGER), "base64": _STRING}
        ),
        "Result": _create_object(
            {},
            file=_STRING | {"description": "The file's name, in a form upload."},
            error=_STRING | {"description": "If it is present, the image has no prediction."},
            classes=_create_array(_create_reference("Class")),
            detections=_create_array(_create_reference("Detection")),
            embedding=_create_array(_NUMBER),
            logits=_create_array({"type": ["number", "null"]}, "null is a value that is infinite."),
            segmentation=_create_object(
                {"size": size, "run_classes": run_classes, "run_lengths": _create_array(_INTEGER)}
            ),
            depth=_create_reference("Tensor"),
            tensors=_create_map(_create_reference("Tensor"), "The network's outputs."),
            steps=steps,
            crops_truncated=_BOOLEAN,
        ),
        "Model": _create_object(
            {
                "name": _STRING,
                "task": {"enum": sorted({*TASKS, "tensors"})},
                "accepts_images": _BOOLEAN,
                "versions": _create_array(_INTEGER),
                "labels": _create_array(_STRING, "By class index."),
            }
        ),
        "LoadError": _create_object(
            {"name": _STRING, "version": {"type": ["integer", "null"]}, "error": _STRING}
        ),
        "Error": _create_object({"error": _STRING}),
    }


def _create_responses(description: str, fields: Schema) -> Schema:
    def create_response(description: str, schema: Schema) -> Schema:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    error = _create_reference("Error")
    return {
        "200": create_response(description, _create_object(fields)),
        "4XX": create_response("The request, or its only file, was rejected.", error),
        "5XX": create_response("The server failed, or is not ready.", error),
    }


def _create_infer_operation() -> Schema:
    _, definitions = msgspec.json.schema_components([InferOptions])
    parameters = [{"name": "model", "in": "path", "required": True, "schema": _STRING}]
    for name, schema in definitions[InferOptions.__name__]["properties"].items():
        description = schema.pop("description")
        parameters.append(
            {"name": name, "in": "query", "description": description, "schema": schema}
        )
    form = _create_object({"image": _create_array(_FILE) | {"minItems": 1}})
    results = _create_array(_create_reference("Result"), "One for each file, in order.")
    return {
        "operationId": "infer",
        "summary": "Runs a model on one image file, or on the files of a form.",
        "parameters": parameters,
        "requestBody": {
            "required": True,
            "content": {
                "multipart/form-data": {"schema": form},
                "application/octet-stream": {"schema": _FILE},
            },
        },
        "responses": _create_responses(
            "A result or an error for each file.",
            {"model": _STRING, "version": _INTEGER, "results": results},
        ),
    }


def create_openapi_document() -> Schema:
    listing = {
        "models": _create_array(_create_reference("Model")),
        "load_errors": _create_array(_create_reference("LoadError")),
        "grpc_port": _INTEGER,
    }
    list_operation = {
        "operationId": "listModels",
        "summary": "Lists the served models, and those that failed to load.",
        "responses": _create_responses("The models.", listing),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "framelane", "version": "1"},
        "paths": {
            MODELS_PATH: {"get": list_operation},
            INFER_PATH: {"post": _create_infer_operation()},
        },
        "security": [{}, {"token": []}],
        "components": {
            "schemas": _create_schemas(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
