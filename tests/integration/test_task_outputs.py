"""Each task on each device, against references that share no code with the server.

The networks pass a float frame's values through unchanged, so a test controls their outputs.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper, numpy_helper

from framelane import Client, Pixels
from tests.support.harness import Server
from tests.support.model_directories import (
    EMBEDDER_OUTPUTS,
    create_reshape_graph,
    write_detection_model,
    write_image_model,
)

WIDTH, HEIGHT, BATCH_SIZE = 112, 80, 4
CLASS_COUNT, ANCHOR_COUNT, QUERY_COUNT, LABEL_COUNT = 1200, 2900, 300, 4
# A batch waits until it is full, so a test's requests always share one.
FULL_BATCH_TOML = f"batch_sizes = [{BATCH_SIZE}]\nqueue_delay_ms = 60000\nlanes = 1"
ACTIVATIONS = ("softmax", "sigmoid", "none")
NORMALISE_BY_POOLING = {"none": True, "first": False, "mean": True, "spatial_mean": False}
CELLS = [
    (column, row, stride)
    for stride in (8, 16, 32)
    for row in range(math.ceil(HEIGHT / stride))
    for column in range(math.ceil(WIDTH / stride))
]
MARKER = -7  # The last value of an input from `encode_outputs`.
OUTPUTS_BY_LAYOUT = {
    "detr": {"logits": (QUERY_COUNT, LABEL_COUNT + 1), "boxes": (QUERY_COUNT, 4)},
    "detr_sigmoid": {"logits": (QUERY_COUNT, LABEL_COUNT), "boxes": (QUERY_COUNT, 4)},
    "yolov5": {"output": (ANCHOR_COUNT, 5 + LABEL_COUNT)},
    "yolov8": {"output": (4 + LABEL_COUNT, ANCHOR_COUNT)},
    "yolox": {"output": (len(CELLS), 5 + LABEL_COUNT)},
    "end_to_end": {"output": (QUERY_COUNT, 6)},
}


@pytest.fixture(scope="module")
def client(device, tmp_path_factory):
    models = tmp_path_factory.mktemp("tasks")

    def write_model(name, task, shape, table):
        graph = create_reshape_graph(WIDTH, HEIGHT, {"output": shape})
        extra_toml = f'precision = "fp32"\n{FULL_BATCH_TOML}\n[{task}]\n{table}'
        write_image_model(
            models / name, graph, task=task, extra_toml=extra_toml, interpolation="nearest"
        )

    for name in ACTIVATIONS:
        write_model(f"classes-{name}", "classification", (CLASS_COUNT,), f'activation = "{name}"')
    for name, normalise in NORMALISE_BY_POOLING.items():
        table = f'pooling = "{name}"\nnormalise = {str(normalise).lower()}'
        write_model(f"pooled-{name}", "embedding", EMBEDDER_OUTPUTS[name], table)
    for name, outputs in OUTPUTS_BY_LAYOUT.items():
        graph = zero_unless_marked(create_reshape_graph(WIDTH, HEIGHT, outputs))
        write_detection_model(
            models / name,
            name,
            graph,
            classes=LABEL_COUNT,
            extra_toml=FULL_BATCH_TOML,
            interpolation="nearest",
            std=1,
        )
    with (
        Server(models, "--frontends", 0, device=device) as server,
        Client(server.address) as client,
    ):
        yield client


def zero_unless_marked(model):
    """A detector that returned the pixels of the verification images would not load."""
    constants = {"last": np.array([-1]), "marker": np.float32(MARKER), "zero": np.float32(0)}
    model.graph.initializer.extend(map(numpy_helper.from_array, constants.values(), constants))
    model.graph.node[0].output[0] = "values"
    for node in (
        helper.make_node("Where", ["is_marked", "values", "zero"], ["flat"]),
        helper.make_node("Equal", ["last_value", "marker"], ["is_marked"]),
        helper.make_node("Gather", ["values", "last"], ["last_value"], axis=1),
    ):
        model.graph.node.insert(1, node)
    return model


def encode_outputs(*outputs):
    """Return the input for which the network produces `outputs`."""
    values = np.concatenate([np.ravel(output) for output in outputs]).astype(np.float32)
    padding = 0, HEIGHT * WIDTH * 3 - len(values)
    return np.pad(values, padding, constant_values=MARKER).reshape(HEIGHT, WIDTH, 3)


def infer_in_one_batch(client, model, outputs, options=({},) * BATCH_SIZE):
    """Send one concurrent request for each of `outputs`, with the corresponding `options`."""

    def infer_image(image, options):
        frame = Pixels(encode_outputs(*image), white_level=255)
        return client.infer([frame], model, timeout=50, **options)[0]

    with ThreadPoolExecutor(BATCH_SIZE) as threads:
        return list(threads.map(infer_image, outputs, options))


def compute_sigmoid(x):
    return 1 / (1 + math.exp(-x))


def compute_softmax(row):
    powers = [math.exp(x - max(row)) for x in row]
    return [power / math.fsum(powers) for power in powers]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_request_in_a_batch_gets_its_own_top_k(client, activation):
    # Multiples of 0.25, so that many are equal. Row 1 would overflow an unshifted softmax.
    logits = np.random.default_rng(0).normal(0, 3, (BATCH_SIZE, CLASS_COUNT)).round(0) / 4
    logits[1] += 300
    counts = [1, 100, 5, 37]
    options = [{"top_k": count, "logits": count == 5} for count in counts]
    results = infer_in_one_batch(client, f"classes-{activation}", logits[:, None], options)
    for result, row, count in zip(results, logits.tolist(), counts, strict=True):
        scores = {
            "softmax": compute_softmax(row),
            "sigmoid": [*map(compute_sigmoid, row)],
            "none": row,
        }[activation]
        expected_indices = sorted(range(CLASS_COUNT), key=lambda index: (-row[index], index))[
            :count
        ]
        assert [entry.index for entry in result.classes] == expected_indices
        assert [entry.score for entry in result.classes] == pytest.approx(
            [scores[index] for index in expected_indices], rel=1e-4
        )
        assert result.logits.tolist() == row if count == 5 else result.logits is None


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_non_finite_logit_fails_only_its_image_unless_it_masks_a_class(client, activation):
    logits = np.zeros((BATCH_SIZE, CLASS_COUNT))
    logits[:, 7] = 1
    logits[:, -1] = 0, np.nan, np.inf, -np.inf
    valid, nan, infinite, masked = infer_in_one_batch(
        client, f"classes-{activation}", logits[:, None]
    )
    assert valid.classes[0].index == masked.classes[0].index == 7
    assert "NaN or infinite" in nan.error
    assert "NaN or infinite" in infinite.error


def test_a_masked_class_does_not_depend_on_the_top_k_of_other_requests(client):
    logits = np.full((BATCH_SIZE, CLASS_COUNT), -np.inf)
    logits[:3, 7], logits[:3, 9] = 3e38, 2e38  # Their sum overflows.
    options = [{"top_k": count} for count in (1, 2, 100, 1)]
    *results, all_masked = infer_in_one_batch(client, "classes-none", logits[:, None], options)
    assert [[entry.index for entry in r.classes[:2]] for r in results] == [[7], [7, 9], [7, 9]]
    assert results[2].classes[2].score == -np.inf
    assert "NaN or infinite" in all_masked.error


@pytest.mark.parametrize(("pooling", "normalise"), NORMALISE_BY_POOLING.items())
def test_embeddings_are_pooled_and_normalised(client, pooling, normalise):
    outputs = np.random.default_rng(0).normal(1, 5, (BATCH_SIZE, *EMBEDDER_OUTPUTS[pooling]))
    outputs[2] = 0
    outputs[3].flat[1] = np.nan
    *results, failed = infer_in_one_batch(client, f"pooled-{pooling}", outputs[:, None])
    assert "NaN or infinite" in failed.error
    for result, output in zip(results, outputs, strict=False):
        expected = {
            "none": lambda x: x,
            "first": lambda tokens: tokens[0],
            "mean": lambda tokens: sum(tokens) / len(tokens),
            "spatial_mean": lambda maps: np.array([plane.sum() / plane.size for plane in maps]),
        }[pooling](output)
        length = (math.hypot(*expected) or 1) if normalise else 1
        np.testing.assert_allclose(result.embedding, expected / length, atol=1e-5)


def generate_detector_outputs(layout, seed):
    """Return a detector's outputs, with boxes clustered on a few objects or outside the image.

    YOLO's are multiples of 1/8 and 1/64, so that float32 is exact and many scores are equal.
    DETR's scores are evenly spaced, so that rounding cannot change their order.
    """
    random = np.random.default_rng(seed)
    if layout.startswith("detr"):
        logits = random.permutation(np.linspace(-9, 3, QUERY_COUNT * LABEL_COUNT)).reshape(
            QUERY_COUNT, LABEL_COUNT
        )
        if layout == "detr":
            logits[range(QUERY_COUNT), logits.argmax(axis=1)] += 6
            powers, scores = (
                np.exp(logits),
                random.permutation(np.linspace(0.01, 0.98, QUERY_COUNT)),
            )
            no_object = powers.max(axis=1) / scores - powers.sum(axis=1)
            logits = np.column_stack([logits, np.log(no_object)])
        return [logits.astype(np.float32), random.random((QUERY_COUNT, 4), np.float32)]
    if layout == "yolox":
        boxes = random.uniform((-1, -1, 1, 1), (2, 2, 2, 2), (len(CELLS), 4))
        return [np.hstack([boxes, random.integers(0, 65, (len(CELLS), 1 + LABEL_COUNT)) / 64])]
    if layout == "end_to_end":
        corners = np.sort(random.integers(-9, WIDTH + 9, (QUERY_COUNT, 2, 2)), axis=1).reshape(
            -1, 4
        )
        scores, classes = (
            random.integers(0, 65, QUERY_COUNT) / 64,
            random.integers(-1, LABEL_COUNT, QUERY_COUNT),
        )
        return [np.column_stack([corners, scores, classes])]
    objects = random.uniform((0, 0, 8, 8), (WIDTH, HEIGHT, 40, 40), (25, 4))
    boxes = objects[random.integers(0, 25, ANCHOR_COUNT)] + random.uniform(-4, 4, (ANCHOR_COUNT, 4))
    scores = random.integers(0, 65, (ANCHOR_COUNT, LABEL_COUNT + (layout == "yolov5"))) / 64
    output = np.hstack([(boxes * 8).round() / 8, scores])
    return [output if layout == "yolov5" else output.T]


def iterate_candidates(layout, outputs):
    """Yield each candidate's class, score, and centre and size in pixels, in network order."""
    if layout.startswith("detr"):
        boxes = (outputs[1] * np.array([WIDTH, HEIGHT] * 2)).tolist()
        for logits, box in zip(outputs[0].tolist(), boxes, strict=True):
            if layout == "detr":
                scores = compute_softmax(logits)[:-1]
                yield scores.index(max(scores)), max(scores), box
            else:
                yield from (
                    (index, compute_sigmoid(logit), box) for index, logit in enumerate(logits)
                )
        return
    if layout == "end_to_end":
        for left, top, right, bottom, score, index in outputs[0].tolist():
            box = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
            yield int(index), score * (index >= 0), box
        return
    for index, row in enumerate((outputs[0].T if layout == "yolov8" else outputs[0]).tolist()):
        scores = row[4:] if layout == "yolov8" else [row[4] * score for score in row[5:]]
        box = row[:4]
        if layout == "yolox":
            *cell, stride = CELLS[index]
            box = [*np.add(box[:2], cell) * stride, *np.exp(box[2:]) * stride]
        yield scores.index(max(scores)), max(scores), box


def compute_iou(first, second):
    def compute_area(left, top, right, bottom):
        return max(0, right - left) * max(0, bottom - top)

    intersection = compute_area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return intersection / (compute_area(*first) + compute_area(*second) - intersection)


def compute_expected_detections(layout, outputs, min_score=0.25, top_k=300):
    kept = []
    for index, score, (x, y, w, h) in sorted(
        iterate_candidates(layout, outputs), key=lambda c: -c[1]
    ):
        box = x - w / 2, y - h / 2, x + w / 2, y + h / 2
        same_class_boxes = [row[2] for row in kept if row[0] == index and layout.startswith("yolo")]
        if score > min_score and all(compute_iou(box, other) <= 0.45 for other in same_class_boxes):
            kept.append((index, score, box))
    limits = [WIDTH, HEIGHT] * 2
    return [(index, score, *np.clip(box, 0, limits)) for index, score, box in kept[:top_k]]


def assert_detections(result, expected):
    assert result.error is None
    assert [d.label for d in result.detections] == [f"class {row[0]}" for row in expected]
    actual = [(d.index, d.score, *d.box) for d in result.detections]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("layout", OUTPUTS_BY_LAYOUT)
def test_detections_match_the_reference_with_each_requests_own_limits(client, layout):
    outputs = [generate_detector_outputs(layout, seed) for seed in range(BATCH_SIZE)]
    options = [{}, {"min_score": 0.75}, {"top_k": 7}, {"min_score": 0.0, "top_k": 1000}]
    results = infer_in_one_batch(client, layout, outputs, options)
    for result, output, request_options in zip(results, outputs, options, strict=True):
        expected = compute_expected_detections(layout, output, **request_options)[:300]
        assert len(expected) >= 7
        assert_detections(result, expected)
    if layout in ("yolov5", "yolov8"):
        candidate_count = sum(
            score > 0.25 for _, score, _ in iterate_candidates(layout, outputs[0])
        )
        assert len(results[0].detections) < min(300, candidate_count / 5)


@pytest.mark.parametrize("layout", OUTPUTS_BY_LAYOUT)
def test_a_nan_fails_only_its_image_and_an_empty_image_succeeds(client, layout):
    empty, nan_score, nan_box, valid = (
        generate_detector_outputs(layout, 0) for _ in range(BATCH_SIZE)
    )
    for outputs in (empty, nan_score, nan_box):
        outputs[0][...] = -50 if layout.startswith("detr") else 0
        if layout == "detr":
            outputs[0][:, -1] = 0
    nan_score[0][-1, -1] = nan_box[-1][0, 0] = np.nan
    results = infer_in_one_batch(client, layout, [empty, nan_score, nan_box, valid])
    assert (results[0].error, results[0].detections) == (None, [])
    assert all("NaN or infinite" in result.error for result in results[1:3])
    assert_detections(results[3], compute_expected_detections(layout, valid))


def test_an_out_of_range_class_index_fails_only_its_image(client):
    outputs = [generate_detector_outputs("end_to_end", seed) for seed in range(BATCH_SIZE)]
    outputs[0][0][7, 5] = LABEL_COUNT
    failed, *others = infer_in_one_batch(client, "end_to_end", outputs)
    assert "a class index beyond its labels" in failed.error
    for result, output in zip(others, outputs[1:], strict=True):
        assert_detections(result, compute_expected_detections("end_to_end", output))


def test_an_image_model_accepts_network_input_tensors(client):
    outputs = [generate_detector_outputs("detr", seed) for seed in range(2 * BATCH_SIZE)]
    images = np.stack([encode_outputs(*each) for each in outputs])
    names = ["boxes", "logits", "CLASSES", "SCORES", "BOXES"]
    tensors = client.infer_tensors({"image": images}, "detr", outputs=names, timeout=50)
    for row, (logits, boxes) in enumerate(outputs):
        np.testing.assert_array_equal(tensors["logits"][row], logits)
        np.testing.assert_array_equal(tensors["boxes"][row], boxes)
        expected = compute_expected_detections("detr", (logits, boxes))
        expected += [(-1, 0, 0, 0, 0, 0)] * (300 - len(expected))
        actual = np.column_stack([tensors[name][row] for name in names[2:]])
        np.testing.assert_allclose(actual, expected, atol=1e-4)
