"""The in-process API."""

from types import SimpleNamespace

import numpy as np
import pytest

from framelane import Pixels, Region
from tests.support.model_directories import (
    create_arithmetic_graph,
    write_detection_model,
    write_embedding_model,
    write_tensor_model,
)
from tests.support.reference import assert_echoes, convert_yuv_to_rgb, create_test_image

pytestmark = pytest.mark.gpu

RGB = create_test_image(321, 201)
# Keeps a stream busy, then fills an array.
SLOW_FILL_KERNEL = """
extern "C" __global__ void fill(unsigned char* target, int size, int value) {
    for (long long start = clock64(); clock64() - start < 200000000;) {}
    for (int i = threadIdx.x; i < size; i += blockDim.x) target[i] = value;
}
"""


@pytest.fixture(scope="module")
def cp():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def pipeline(echo):
    from framelane_server.pipeline import Pipeline

    with Pipeline(echo) as pipeline:
        yield pipeline


def assert_rows_echo(batch, images):
    outputs = batch.on_host()
    for row, rgb in zip(outputs.logits, images, strict=True):
        assert_echoes(SimpleNamespace(logits=row), rgb)
    assert (outputs.classes[:, 0] == outputs.logits.argmax(axis=1)).all()


def test_cupy_frames_of_each_format_and_stride_are_read(pipeline, cp):
    rgb, y, uv = cp.asarray(RGB), RGB[..., 0], RGB[:101, :161, 1:]
    surface = cp.asarray(np.pad(y, ((0, 0), (0, 191))))
    nv12 = Pixels((surface[:, :321], cp.asarray(uv)), "nv12", matrix="bt709")
    frames = [
        rgb,
        rgb[10:90, 5:200],
        rgb[::-1, :, ::-1],
        Pixels(cp.asarray(RGB.astype("f4") / 255), white_level=1),
        nv12,
        Pixels(rgb, regions=[Region(x, x, 50, 40) for x in range(40)]),  # More than one batch.
    ]
    images = [RGB, RGB[10:90, 5:200], RGB[::-1, :, ::-1], RGB]
    images.append(convert_yuv_to_rgb(y, *np.moveaxis(uv, 2, 0), "bt709"))
    images += [RGB[x : x + 40, x : x + 50] for x in range(40)]
    assert_rows_echo(pipeline.submit(frames, logits=True), images)


def test_a_batch_waits_for_the_callers_stream_and_records_inputs_read(pipeline, cp):
    frame, fill = cp.zeros((200, 300, 3), np.uint8), cp.RawKernel(SLOW_FILL_KERNEL, "fill")
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        fill((1,), (256,), (frame, np.int32(frame.size), np.int32(77)))
        batch = pipeline.submit([frame], logits=True)
        stream.wait_event(batch.inputs_read)
        frame.data.memset_async(0, frame.nbytes, stream)
        logits = batch.on_gpu().logits
        assert isinstance(logits, cp.ndarray)
        assert (logits.get() == 77).all()


def test_pytorch_tensors_on_a_non_default_stream_are_synchronised(pipeline):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.from_numpy(RGB.copy()).cuda()
        y, uv = torch.zeros_like(source[..., 0]), torch.full((101, 322), 128).byte().cuda()
        torch.cuda._sleep(200_000_000)
        y.copy_(source[..., 0])
        planar = source.permute(2, 0, 1).contiguous()
        frames = [Pixels((y, uv), "nv12", full_range=True), planar.permute(1, 2, 0)]
        batch = pipeline.submit(frames, logits=True)
        on_gpu = torch.from_dlpack(batch.on_gpu().logits).cpu().numpy()
    assert_rows_echo(batch, [RGB[..., [0, 0, 0]], RGB])
    assert (on_gpu == batch.on_host().logits).all()


def test_frames_outlive_the_callers_references(pipeline, cp):
    images = [create_test_image(640, 480, seed) for seed in range(30)]
    batches = [pipeline.submit([cp.asarray(rgb)], logits=True) for rgb in images]
    for batch, rgb in zip(batches, images, strict=True):
        assert_rows_echo(batch, [rgb])


def test_a_garbage_collected_pipeline_completes_its_queued_batches(echo, cp):
    from framelane_server.pipeline import Pipeline

    pipeline, frame = Pipeline(echo), cp.zeros((200, 300, 3), np.uint8)
    cp.RawKernel(SLOW_FILL_KERNEL, "fill")(
        (1,), (256,), (frame, np.int32(frame.size), np.int32(77))
    )
    batch = pipeline.submit([frame], logits=True)
    del pipeline, frame
    assert batch.done.done
    assert (batch.on_host().logits == 77).all()


def test_an_invalid_frame_is_reported_by_index_and_nothing_is_queued(pipeline, cp):
    rgb = cp.asarray(RGB)
    for frame, message in (
        (RGB, "expected an array on the GPU"),
        (rgb[..., :2], "must have the shape"),
        (Pixels(rgb, regions=[Region(300, 0, 50, 50)]), "not inside"),
    ):
        with pytest.raises(ValueError, match=f"frame 1: .*{message}"):
            pipeline.submit([rgb, frame])
    assert pipeline.submit([]).on_host().classes.shape == (0, 5)


def test_a_classifier_rejects_min_score(pipeline, cp):
    with pytest.raises(ValueError, match="min_score is for detectors"):
        pipeline.submit([cp.asarray(RGB)], min_score=0.5)


def test_tensors_with_different_batch_sizes_are_rejected(cp, tmp_path):
    from framelane_server.pipeline import Pipeline

    directory = write_tensor_model(
        tmp_path / "sum", create_arithmetic_graph(), "max_batch_size = 4"
    )
    first, second = cp.ones((3, 4), "float32"), cp.ones((3, 4), "int32")
    with Pipeline(directory, lanes=1) as pipeline:
        assert (pipeline.submit_tensors({"a": first, "b": second}).on_host()["sum"] == 2).all()
        with pytest.raises(ValueError, match=r"one batch size, .* got \[3, 1\]"):
            pipeline.submit_tensors({"a": first, "b": second[:1]})


def test_embeddings_and_detections_have_their_own_result_tuples(cp, tmp_path):
    from framelane_server.pipeline import Pipeline

    rgb = create_test_image(4, 4)
    directory = write_embedding_model(tmp_path / "embedder", extra_toml="batch_sizes = [2]")
    with Pipeline(directory, lanes=1) as pipeline:
        embeddings, logits = pipeline.submit([cp.asarray(rgb)] * 3).on_host()
    assert logits is None
    assert (np.sort(embeddings) == np.sort(rgb, axis=None)).all()

    frames = [cp.asarray(create_test_image(64, 48, seed)) for seed in range(3)]
    directory = write_detection_model(tmp_path / "yolo", "yolov8", extra_toml="batch_sizes = [2]")
    with Pipeline(directory) as pipeline:
        classes, scores, boxes, _ = pipeline.submit(frames, top_k=50, min_score=0.6).on_host()
        single = pipeline.submit(frames[2:], top_k=50, min_score=0.6).on_host()
    assert boxes.shape == (3, 50, 4)
    assert ((classes >= 0) == (scores > 0.6)).all()
    assert (classes[:, 0] >= 0).all()
    assert 1 < boxes[..., 2].max() <= 64
    np.testing.assert_allclose(single.boxes[0], boxes[2], atol=0.01)
