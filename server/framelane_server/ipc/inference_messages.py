"""The messages between a front end and a device, and the serialised form of a model's metadata."""

from __future__ import annotations

import dataclasses
from typing import Any, cast, get_type_hints

import msgspec

from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Signature
from framelane_server.ipc.codec import Message, decode_value, encode_value
from framelane_server.loaders.ensemble import EnsembleInfo, create_ensemble_info
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.scheduling.jobs import Job
from framelane_server.tasks import TASKS
from framelane_server.tasks.ensemble import Step
from framelane_server.tasks.ensemble_config import StepConfig


class SubmitJobs(Message[None]):
    jobs_by_request: list[tuple[InferenceRequest, list[Job]]]


class CancelJobs(Message[None]):
    model_key: str
    job_ids: list[int]


class CompleteJobs(Message[None]):
    results: list[tuple[int, Any]]  # Each job's id and `JobResult`.


class ReadMemory(Message[bytes]):
    address: int
    size: int


class WriteMemory(Message[None]):
    address: int
    data: bytes


def encode_model_info(info: ModelInfo) -> bytes:
    """Serialises `info`. An image model's task is reduced to its name and config."""
    if isinstance(info, EnsembleInfo):
        steps = [(s.config, encode_model_info(cast(ModelInfo, s.model))) for s in info.task.steps]
        identity = info.name, info.version, info.generation
        return bytes(encode_value({"identity": identity, "steps": steps}))
    fields = {field.name: getattr(info, field.name) for field in dataclasses.fields(info)}
    if isinstance(info, ImageModelInfo):
        fields["task"] = info.task.name, info.task.config
    return bytes(encode_value(fields))


def decode_model_info(data: bytes) -> ModelInfo:
    fields, field_types = decode_value(data), get_type_hints(ImageModelInfo)
    if "steps" in fields:
        steps = [
            Step(msgspec.convert(config, StepConfig), cast(ImageModelInfo, decode_model_info(info)))
            for config, info in fields["steps"]
        ]
        name, version, generation = fields["identity"]
        return create_ensemble_info(name, version, generation, steps)
    task_name, config = fields.pop("task", (None, None))
    for name, value in fields.items():  # The hook accepts a mean image, which is already an array.
        fields[name] = msgspec.convert(value, field_types[name], dec_hook=lambda _, array: array)
    if task_name is None:
        return ModelInfo(**fields)
    task_type, signature = TASKS[task_name], Signature(fields["inputs"], fields["outputs"])
    config = msgspec.convert(config, task_type.config_type)
    task = task_type(config, signature, fields["preprocess"], fields["labels"])
    return ImageModelInfo(task=task, **fields)
