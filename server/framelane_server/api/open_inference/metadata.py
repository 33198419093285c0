"""Model lookup, metadata, configuration and statistics, in the protocol's terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from framelane_proto.inference import inference_pb2 as pb
from framelane_proto.inference import model_config_pb2 as config_pb
from framelane_server.api.open_inference.codec import DATATYPE_BY_DTYPE
from framelane_server.common.errors import InvalidInputError, NotFoundError, quote_text
from framelane_server.common.tensors import TensorSpec
from framelane_server.frontend.service import InferenceService
from framelane_server.frontend.tensor_inputs import select_output_columns
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.telemetry.statistics import Duration, VersionStatistics

_PLATFORM = "framelane"
_DURATION_NAMES = "success", "fail", "queue", "compute_input", "compute_infer", "compute_output"


def find_model(service: InferenceService, name: str, version: str) -> ModelInfo:
    # Unlike the native API, Triton has no default model and no version 0 for the latest.
    if not name:
        names = ", ".join(service.models) or "none"
        raise NotFoundError(f"no model is named ''; there are: {names}")
    if not version:
        return service.get_model(name)
    if not (version.isascii() and version.isdigit() and len(version) <= 20):
        raise InvalidInputError(f"the version {quote_text(version)} is not an unsigned integer")
    if not int(version):
        raise NotFoundError(f"{service.get_model(name).name} has no version 0")
    return service.get_model(name, int(version))


def find_versions(service: InferenceService, name: str, version: str) -> Sequence[ModelInfo]:
    model = find_model(service, name, version)
    return [model] if version else service.models[name]


def build_model_metadata(versions: Sequence[ModelInfo]) -> pb.ModelMetadataResponse:
    response = pb.ModelMetadataResponse(name=versions[-1].name, platform=_PLATFORM)
    response.versions.extend(str(model.version) for model in versions)
    inputs, outputs = get_tensor_specs(versions[-1])
    for tensors, specs in ((response.inputs, inputs), (response.outputs, outputs)):
        for name, dtype, shape in specs:
            tensors.add(name=name, datatype=DATATYPE_BY_DTYPE[dtype], shape=shape)
    return response


def build_model_config(model: ModelInfo, max_images: int) -> config_pb.ModelConfig:
    """Returns the model's config.pbtxt, if any, completed from the served model."""
    config = config_pb.ModelConfig(platform=_PLATFORM, backend=_PLATFORM)
    config.MergeFromString(model.triton_config)
    config.name = model.name
    # Clients treat this as the limit for a request, and the server splits larger image batches.
    is_image_model = isinstance(model, ImageModelInfo)
    config.max_batch_size = max_images if is_image_model else model.max_batch_size
    if is_batched := config.max_batch_size > 0:
        config.dynamic_batching.SetInParent()
    # config.pbtxt lists either no inputs or all of them, and likewise for the outputs.
    tensor_lists: list[Any] = [config.input, config.output]
    for tensors, specs in zip(tensor_lists, get_tensor_specs(model), strict=True):
        configured = {tensor.name: tensor for tensor in tensors}
        for name, dtype, shape in specs:
            tensor = configured[name] if configured else tensors.add(name=name)
            tensor.data_type = f"TYPE_{DATATYPE_BY_DTYPE[dtype].replace('BYTES', 'STRING')}"
            if not tensor.dims:
                tensor.dims.extend(shape[is_batched:])
    return config


def get_tensor_specs(model: ModelInfo) -> tuple[Sequence[TensorSpec], Sequence[TensorSpec]]:
    """Returns only the default inputs and outputs, because perf_analyzer uses all those listed."""
    if isinstance(model, ImageModelInfo):
        outputs = [column.spec for column in select_output_columns(model, ())]
        return [TensorSpec(model.get_tensor_name("IMAGE"), "bytes", (-1, 1))], outputs
    return model.inputs, model.outputs


def build_model_statistics(model: ModelInfo, totals: VersionStatistics) -> pb.ModelStatistics:
    durations = {name: _convert_duration(getattr(totals, name)) for name in _DURATION_NAMES}
    durations |= dict.fromkeys(("cache_hit", "cache_miss"), pb.StatisticDuration())
    statistics = pb.ModelStatistics(
        name=model.name,
        version=str(model.version),
        last_inference=totals.last_inference_ms,
        inference_count=totals.inference_count,
        execution_count=totals.execution_count,
        inference_stats=pb.InferStatistics(**durations),
    )
    for batch_size, batches in sorted(totals.batches.items()):
        statistics.batch_stats.add(
            batch_size=batch_size,
            compute_input=_convert_duration(batches.compute_input),
            compute_infer=_convert_duration(batches.compute_infer),
            compute_output=pb.StatisticDuration(count=batches.compute_infer.event_count),
        )
    return statistics


def _convert_duration(duration: Duration) -> pb.StatisticDuration:
    return pb.StatisticDuration(count=duration.event_count, ns=duration.ns)
