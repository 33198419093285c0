"""Tasks turn a network's outputs into results. Each has one module and an entry in `TASKS`."""

from __future__ import annotations

from typing import Any

from framelane_server.tasks.base import Task
from framelane_server.tasks.classification import ClassificationTask
from framelane_server.tasks.depth import DepthTask
from framelane_server.tasks.detection import DetectionTask
from framelane_server.tasks.embedding import EmbeddingTask
from framelane_server.tasks.segmentation import SegmentationTask
from framelane_server.tasks.tensors import TensorsTask
from framelane_server.tasks.zero_shot import ZeroShotTask

_TASK_TYPES = (
    *(ClassificationTask, EmbeddingTask, DetectionTask),
    *(SegmentationTask, DepthTask, ZeroShotTask, TensorsTask),
)
TASKS: dict[str, type[Task[Any]]] = {task_type.name: task_type for task_type in _TASK_TYPES}
