"""A loaded model: the metadata that front ends use, and the network that back ends build."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from framelane_server.common.errors import InvalidInputError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Shape, TensorSpec
from framelane_server.frames.preprocess import Preprocess
from framelane_server.tasks.base import LOGITS, RASTER, Task

if TYPE_CHECKING:
    import onnx

Precision = Literal["auto", "fp16", "fp32", "int8"]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The part of a model that is sent to the front ends. This base class is a tensor model."""

    name: str
    version: int = 1
    # Distinguishes loads of the same name and version. It is the same on every device.
    generation: int = 0
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # The most rows in one request's tensors. With 0, no dimension is known to be a batch, and each
    # request runs alone. An image model takes any number of rows.
    max_batch_size: int = 0
    output_labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    triton_config: bytes = b""  # The config.pbtxt, if any, as a serialised `ModelConfig`.

    @functools.cached_property
    def key(self) -> str:
        return f"{self.name}/{self.version}/{self.generation}"

    def count_rows(self, shapes: Sequence[Shape]) -> int:
        """Validates and returns the batch size of a request whose inputs have `shapes`."""
        limit = math.inf if isinstance(self, ImageModelInfo) else self.max_batch_size
        if not limit:
            return 1
        counts = [shape[0] for shape in shapes]
        if len(set(counts)) > 1 or counts[0] < 1:
            raise InvalidInputError(f"the inputs need one batch size, of at least 1; got {counts}")
        if counts[0] > limit:
            raise InvalidInputError(
                f"the batch size is {counts[0]}; the limit of {self.name} is {limit}"
            )
        return counts[0]


class OutputColumn(NamedTuple):
    """A tensor that an image model can return, and the task output that holds it."""

    spec: TensorSpec
    source: str
    start: int = 0  # Its offset in each row of `LOGITS`, in elements.


@dataclass(frozen=True, kw_only=True)
class ImageModelInfo(ModelInfo):
    """A model that takes images.

    `inputs` are the image, `(-1, *preprocess.shape)` of `preprocess.dtype`, and perhaps its pixel
    mask, `(-1, height, width)` of any numeric type. `outputs` are those that `task` reads, in its
    order, as float32. Only their first dimension is dynamic.
    """

    preprocess: Preprocess
    task: Task[Any]
    labels: tuple[str, ...]  # One for each class. Empty for an embedding.
    # The Open Inference Protocol's names for IMAGE, CLASSES and so on, where they differ.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    tile_size: int = 0  # With `tile_overlap`, the default for requests. 0 is no tiling.
    tile_overlap: float | None = None

    @classmethod
    def from_task(cls, name: str, task: Task[Any], **fields: Any) -> ImageModelInfo:
        fields |= task.signature._asdict()
        return cls(name=name, preprocess=task.preprocess, task=task, labels=task.labels, **fields)

    def get_tensor_name(self, default_name: str) -> str:
        return self.tensor_names.get(default_name, default_name)

    @functools.cached_property
    def output_columns(self) -> dict[str, OutputColumn]:
        """The task's outputs, and then the network's, by the names that callers use."""
        request = InferenceRequest(top_k=self.task.resolve_options(0, None)[0])
        specs = {spec.name: spec for spec in self.task.get_output_specs(request)}
        specs[LOGITS], columns, start = self.outputs[0], {}, 0
        if raster_spec := self.task.raster_spec:
            specs[raster_spec.name] = raster_spec
        for source in self.task.protocol_names:
            name = self.get_tensor_name(source)
            spec = specs[source]
            is_raster = spec is raster_spec
            columns[name] = OutputColumn(spec._replace(name=name), RASTER if is_raster else source)
        for spec in self.outputs:
            source = RASTER if self.task.raster_holds_logits else LOGITS
            columns.setdefault(spec.name, OutputColumn(spec, source, start))
            start += math.prod(spec.shape[1:])
        return columns


class ShapeRange(NamedTuple):
    least: Shape
    usual: Shape
    most: Shape


@dataclass(frozen=True, slots=True, kw_only=True)
class BuildSettings:
    """TensorRT's settings. None leaves one to TensorRT, and the CPU ignores them all."""

    # For a tensor model: each profile gives the range of every input with a dynamic dimension.
    profiles: tuple[Mapping[str, ShapeRange], ...] = ()
    workspace_mib: int | None = None
    optimisation_level: int | None = None
    timing_iterations: int | None = None
    timing_cache: bool | None = None
    debug_sync: bool = False
    aux_streams: int | None = None
    persistent_cache_mib: int | None = None
    memory_budget_mib: int | None = None  # For all that TensorRT allocates for this model.
    nvtx: bool = False


class TextTower(NamedTuple):
    """A zero-shot model's network for texts, from token ids to embeddings."""

    graph: onnx.ModelProto
    tokenizer: str  # The JSON of the `tokenizers` library, with its padding settings.


@dataclass(frozen=True, kw_only=True)
class Model:
    """`network` is an ONNX graph that holds its own weights, or a user's TensorRT plan.

    An image model's graph has exactly `info.inputs` and `info.outputs`, in that order. Its batch
    dimension, after `resolve_batch_size`, is dynamic, or else fixed at 1 and `batch_sizes` is
    `(1,)`. A plan may have further outputs, and any of its outputs may be float16.
    """

    info: ModelInfo
    network: onnx.ModelProto | bytes
    # "auto" is FP16 on a GPU if that passes verification. With "fp32" the network runs unchanged,
    # whatever its own types. The CPU treats "auto" and "fp16" as "fp32".
    precision: Precision = "auto"
    quantised_network: onnx.ModelProto | None = None  # For "int8": `network` with Q/DQ nodes.
    batch_sizes: tuple[int, ...] | None = None  # Ascending. None leaves them to the back end.
    lanes: int | None = None
    queue_delay_seconds: float = 0.0  # How long a batch that is not full may wait for more jobs.
    build: BuildSettings = BuildSettings()
    text_tower: TextTower | None = None  # Required for a zero-shot model.

    @functools.cached_property
    def fingerprint(self) -> str:
        """The digest of `network`, for cache keys."""
        from framelane_server.graphs.inspection import compute_fingerprint  # It imports ONNX.

        return compute_fingerprint(self.network)
