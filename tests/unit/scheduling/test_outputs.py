"""Rasters of jobs that have no range in the ring, such as the frames of a video."""

import ctypes

import numpy as np

from framelane_server.common.errors import InvalidInputError
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.frames.preprocess import SAMPLE_DTYPE, Preprocess, pack_samples
from framelane_server.model import ImageModelInfo
from framelane_server.scheduling.jobs import Job
from framelane_server.scheduling.outputs import RasterBatch, split_task_outputs
from framelane_server.tasks.base import RASTER, split_rows
from framelane_server.tasks.depth import DepthConfig, DepthTask


def test_job_gets_its_own_rows_unless_they_exceed_the_limit():
    specs = TensorSpec("x", "float32", (-1, 3, 2, 2)), TensorSpec("y", "float32", (-1, 2, 2))
    task = DepthTask(
        DepthConfig(), Signature(specs[:1], specs[1:]), Preprocess(width=2, height=2), ()
    )
    layout = FrameLayout(PixelFormat.GREY, 5000, 5000, (0,), (5000,))
    job_regions = [((0, 0, 3, 2), (1, 1, 1, 5)), (), ((0, 0, 2, 2),)]
    batch = [
        (InferenceRequest(), Job(index, samples=pack_samples(task.preprocess, layout, regions)))
        for index, regions in enumerate(job_regions)
    ]
    samples = np.frombuffer(b"".join(job.samples for _, job in batch), SAMPLE_DTYPE)
    arrays = task.postprocess_cpu([np.ones((4, 2, 2))], samples, InferenceRequest())
    rasters = RasterBatch(task, batch, 0)
    for row, (address, size) in enumerate(
        zip(*rasters.allocate_rows(samples, arrays), strict=True)
    ):
        ctypes.memset(address, row, size)
    info = ImageModelInfo.from_task("depth", task)
    first, oversize, last = split_task_outputs(info, batch, arrays, (), rasters)
    assert [bytes(row[RASTER]) for row in split_rows(first)] == [b"\0" * 24, b"\1" * 20]
    assert isinstance(oversize, InvalidInputError)
    assert "take 100000000 bytes" in str(oversize)
    assert [bytes(row[RASTER]) for row in split_rows(last)] == [b"\3" * 16]
