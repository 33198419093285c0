"""Validates the query string of a REST request, and applies it to an inference."""

from __future__ import annotations

import json
from collections.abc import Mapping

from framelane_proto.inference import inference_pb2 as pb
from framelane_server.api.open_inference.inference import get_top_k_output_names
from framelane_server.api.open_inference.metadata import get_tensor_specs
from framelane_server.api.open_inference.rest_json import convert_json_to_message
from framelane_server.common.errors import InvalidInputError, quote_text
from framelane_server.model import ModelInfo

_INFERENCE_KEYS = (
    *("candidate_labels", "classification", "min_score", "normalise", "priority"),
    *("tile_overlap", "tile_size", "timeout", "top_k"),
)


def check_query(method: str, query: Mapping[str, str]) -> None:
    """Rejects a key that `method` does not accept. `query` may repeat keys."""
    accepted = _INFERENCE_KEYS if method == "ModelInfer" else ()
    seen = set()
    for key, _ in query.items():  # Unlike `keys()`, this includes each repetition.
        if key not in accepted:
            raise InvalidInputError(
                f"unknown query parameter {quote_text(key)}; "
                f"this path accepts {', '.join(accepted) or 'none'}"
            )
        if key in seen:
            raise InvalidInputError(f"the query parameter {key} is repeated")
        seen.add(key)


def apply_query(request: pb.ModelInferRequest, model: ModelInfo, query: Mapping[str, str]) -> None:
    values = {key: _parse_value(text) for key, text in query.items()}
    if "candidate_labels" in query:  # The parameter is a string that holds JSON.
        values["candidate_labels"] = query["candidate_labels"]
    parameters = convert_json_to_message({"parameters": values}, pb.ModelInferRequest()).parameters
    for key, value in parameters.items():
        if key == "classification":
            _request_classification(request, model, value)
        elif key in request.parameters:
            raise InvalidInputError(f"the parameter {key} is in both the query and the body")
        else:
            request.parameters[key].CopyFrom(value)


def _request_classification(
    request: pb.ModelInferRequest, model: ModelInfo, class_count: pb.InferParameter
) -> None:
    """Requests the default outputs, with the scores first and classified."""
    if request.outputs:
        raise InvalidInputError(
            "the query parameter classification cannot be combined with `outputs`; "
            "set it in the parameters of an output"
        )
    default_names = [spec.name for spec in get_tensor_specs(model)[1]]
    # Each classified score includes its class index, so CLASSES would be redundant.
    replaced_names = get_top_k_output_names(model) or default_names[:1]
    request.outputs.add(name=replaced_names[0], parameters={"classification": class_count})
    for name in default_names:
        if name not in replaced_names:
            request.outputs.add(name=name)
    if "binary_data_output" in request.parameters:  # It does not apply to named outputs.
        for output in request.outputs:
            output.parameters["binary_data"].CopyFrom(request.parameters["binary_data_output"])


def _parse_value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
