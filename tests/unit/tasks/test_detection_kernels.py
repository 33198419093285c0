"""The kernels of detect.cu against the CPU reference, for every form and geometry."""

import numpy as np
import pytest

from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Signature, TensorSpec
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.frames.preprocess import SAMPLE_DTYPE, Preprocess, pack_samples
from framelane_server.tasks.detection import DetectionConfig, DetectionTask

WIDTH, HEIGHT, ROW_COUNT, CLASS_COUNT = 96, 64, 700, 3
REGIONS = ((0, 0, 400, 300), (33, 17, 90, 201), (100, 100, 31, 19))
GENERIC = {"layout": "generic", "boxes": "0", "scores": "1", "box_format": "centre"}
CONFIGS = {
    "masks": {"layout": "yolov8", "masks": True},
    "end-to-end masks": {"layout": "end_to_end", "masks": True, "max_detections": 70},
    "keypoints": {"layout": "yolov8", "keypoint_shape": (5, 3), "class_agnostic": True},
    "keypoints without scores": {"layout": "yolov5", "keypoint_shape": (4, 2)},
    "oriented": {"layout": "yolov8", "oriented": True, "max_overlap": 0.7},
    "end-to-end oriented": {"layout": "end_to_end", "oriented": True, "max_detections": 1000},
    "corners": {"layout": "yolov8", "box_format": "corners"},
    "rtdetr": {"layout": "rtdetr"},
    "generic": GENERIC
    | {"box_units": "fractions", "classes": "2", "keypoints": "3", "keypoint_shape": (2, 2)},
    "generic oriented": GENERIC | {"box_units": "pixels", "oriented": True, "max_overlap": 0.5},
}


def generate_outputs(config):
    random, shape = np.random.default_rng(0), (len(REGIONS), ROW_COUNT)
    is_fractional = config.layout == "rtdetr" or config.box_units == "fractions"
    unit = np.array([WIDTH, HEIGHT] if is_fractional else [1, 1])
    centres = random.uniform(-4, (WIDTH + 4, HEIGHT + 4), (*shape, 2)) / unit
    sizes = random.uniform(0.5, 30, (*shape, 2)) / unit
    boxes = [centres, sizes]
    if config.box_format == "corners" or (config.layout == "end_to_end" and not config.oriented):
        boxes = [centres - sizes / 2, centres + sizes / 2]
    scores = random.integers(0, 65, (*shape, CLASS_COUNT + 1)) / 64
    classes = random.integers(-1, CLASS_COUNT, (*shape, 1))
    extras, prototypes = np.empty((*shape, 0)), []
    if config.oriented:
        extras = random.uniform(-1, 2.5, (*shape, 1))
    if config.keypoint_shape:
        extras = random.uniform(-0.1, 1.1, (*shape, *config.keypoint_shape))
        extras[..., :2] *= np.array([WIDTH, HEIGHT]) / unit
        extras = extras.reshape(*shape, -1)
    if config.masks:
        extras = random.normal(size=(*shape, 6))
        prototypes = [random.normal(size=(len(REGIONS), 6, HEIGHT // 4, WIDTH // 4))]
    if config.layout == "generic" and config.oriented:
        return [np.dstack([*boxes, extras]), scores[..., 1:]]
    if config.layout == "generic":
        return [np.dstack(boxes), scores[..., 0], classes, extras]
    middle = {"yolov5": [scores], "end_to_end": [scores[..., :1], classes]}
    rows = np.dstack([*boxes, *middle.get(config.layout, [scores[..., 1:]]), extras])
    return [rows.swapaxes(1, 2) if config.layout == "yolov8" else rows, *prototypes]


def run_kernels(task, outputs, samples, request):
    """Returns the arrays of fixed size, and each row's masks."""
    import cupy as cp

    stream, inputs = cp.cuda.Stream(), [cp.asarray(output) for output in outputs]
    device_samples = cp.asarray(samples.view(np.uint8))
    specs = task.get_output_specs(request)
    results = {name: cp.full((len(samples), *shape[1:]), 7, dtype) for name, dtype, shape in specs}
    kernels = task.create_gpu_postprocessor(len(samples), cp.cuda.alloc)
    shared = stream, [array.data.ptr for array in inputs], device_samples.data.ptr
    addresses = {name: array.data.ptr for name, array in results.items()}
    kernels(*shared, len(samples), request, addresses)
    stream.synchronize()
    arrays = {name: array.get() for name, array in results.items()}
    if not task.raster_spec:
        return arrays, []
    sizes = task.measure_rasters(samples, arrays)
    masks = [cp.empty(int(size), np.uint8) for size in sizes]
    targets = cp.asarray(np.array([(mask.data.ptr, mask.size) for mask in masks], np.int64))
    kernels.render_rasters(*shared, request, addresses, targets.data.ptr, sizes)
    stream.synchronize()
    return arrays, [mask.get() for mask in masks]


@pytest.mark.gpu
@pytest.mark.parametrize(("fit", "top_k"), [("letterbox", 0), ("stretch", 9)])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_kernels_agree_with_the_cpu(name, fit, top_k):
    config, preprocess = (
        DetectionConfig(**CONFIGS[name]),
        Preprocess(width=WIDTH, height=HEIGHT, fit=fit),
    )
    outputs = [np.ascontiguousarray(output, np.float32) for output in generate_outputs(config)]
    specs = (TensorSpec(str(i), "float32", (-1, *o.shape[1:])) for i, o in enumerate(outputs))
    task = DetectionTask(config, Signature((), tuple(specs)), preprocess, "abc")
    layout = FrameLayout.create_packed(PixelFormat.RGB, 400, 300, 1)
    samples = np.frombuffer(pack_samples(preprocess, layout, REGIONS), SAMPLE_DTYPE)
    request = InferenceRequest(top_k=task.resolve_options(top_k, None)[0], min_score=0.25)

    expected = task.postprocess_cpu(outputs, samples, request)
    actual, masks = run_kernels(task, outputs, samples, request)

    assert (expected["CLASSES"][:, 8] >= 0).all()
    for key, array in actual.items():
        np.testing.assert_allclose(array, expected[key], atol=1e-3, err_msg=key)
    for row, mask in enumerate(masks):
        arrays = {key: array[row] for key, array in (expected | actual).items()}
        reference = task.render_raster([output[row] for output in outputs], samples[row], arrays)
        assert np.unpackbits(reference).mean() > 0.05
        assert np.unpackbits(mask ^ reference).mean() < 1e-4


def test_the_head_record_has_the_size_of_its_struct():
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    from framelane_server.cuda.kernels import read_kernel_source
    from framelane_server.tasks.detection_gpu import CANDIDATE_BYTES, HEAD_DTYPE

    code = read_kernel_source("detect.cu")
    for struct, size in (("Head", HEAD_DTYPE.itemsize), ("Detection", CANDIDATE_BYTES)):
        code += f"static_assert(sizeof({struct}) == {size});"
    program = nvrtc.createProgram(code, "kernel.cu", (), ())
    nvrtc.compileProgram(program, ("--std=c++17", "-arch=sm_75"))
    assert b"render_masks" in nvrtc.getCUBIN(program)
