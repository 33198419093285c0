"""Tiled results and oriented crops, compared with separate calls for the same rectangles."""

import cv2
import numpy as np
import pytest

from framelane import Box, Client, FramelaneError
from tests.support.clients import encode_png
from tests.support.ensembles import (
    assert_similar,
    create_block_image,
    infer_regions,
    write_ensemble,
)
from tests.support.harness import Server
from tests.support.inference_calls import (
    build_grpc_request,
    build_image_case,
    build_output,
    create_inference_stub,
    get_rpc_error,
    parse_output_arrays,
)
from tests.support.model_directories import write_embedding_model
from tests.support.reference import encode_image
from tests.support.tiled_models import (
    BATCHES,
    compute_overlap,
    group_greedily,
    list_tiles,
    write_colour_segmenter,
    write_small_box_detector,
)

WIDTH, HEIGHT = 160, 120
IMAGE = create_block_image(0, WIDTH, HEIGHT)
REGIONS = [*list_tiles(WIDTH, HEIGHT, 50), (0, 0, WIDTH, HEIGHT)]
ORIENTED = {"name": "objects", "model": "oriented", "top_k": 4}


@pytest.fixture(scope="module")
def tile_server(tmp_path_factory, device):
    root = tmp_path_factory.mktemp("models")
    write_small_box_detector(root / "boxes", extra_toml="tile_size = 64\ntile_overlap = 0.5")
    write_small_box_detector(root / "masks", "masks = true")
    write_small_box_detector(root / "keypoints", "keypoint_shape = [2, 3]")
    write_small_box_detector(root / "oriented", "oriented = true")
    write_colour_segmenter(root / "segmenter")
    write_embedding_model(root / "embedder", extra_toml=BATCHES)
    write_ensemble(
        root / "tiled",
        {"name": "objects", "model": "masks", "tile_size": 50},
        {"name": "pixels", "model": "embedder", "parent": "objects"},
        {"name": "parts", "model": "boxes", "parent": "objects", "tile_size": 16, "max_crops": 3},
        {"name": "map", "model": "segmenter", "tile_size": 50},
        {"name": "crop_map", "model": "segmenter", "parent": "objects", "max_crops": 9},
    )
    write_ensemble(
        root / "rotated",
        ORIENTED,
        *(
            {"name": model, "model": model, "parent": "objects", "padding": 0.5}
            for model in ("embedder", "masks", "keypoints", "oriented")
        ),
        {"name": "inner", "model": "embedder", "parent": "oriented"},
    )
    with Server(root, "--frontends", 0, "--max-pixels", 100_000, device=device) as server:
        yield server


@pytest.fixture(scope="module")
def client(tile_server):
    with Client(tile_server.address) as client:
        yield client


def compute_groups(client, image, model, regions=REGIONS):
    predictions = infer_regions(client, image, regions, model, tile_size=0)
    detections = sorted((d for p in predictions for d in p.detections), key=lambda d: -d.score)
    groups = group_greedily(
        detections, lambda a, b: a.index == b.index and compute_overlap(a.box, b.box) >= 0.5
    )
    assert 5 < len(groups) < len(detections)
    return groups


def check_boxes(detections, groups):
    assert [d.index for d in detections] == [group[0].index for group in groups]
    for detection, group in zip(detections, groups, strict=True):
        boxes = np.array([member.box for member in group])
        expected = group[0].score, *boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)
        np.testing.assert_allclose((detection.score, *detection.box), expected, atol=1e-3)


def render_masks(detections, width=WIDTH, height=HEIGHT):
    canvas = np.zeros((height, width), bool)
    for detection in detections:
        (x, y), mask = detection.mask_origin, detection.mask
        canvas[y : y + mask.shape[0], x : x + mask.shape[1]] |= mask
    return canvas


def test_tiles_and_the_whole_image_are_merged(client):
    images = [IMAGE, encode_image(create_block_image(1), orientation=3)]
    results = client.infer(images, "boxes", tile_size=50, tile_overlap=0.2)
    for image, result in zip(images, results, strict=True):
        check_boxes(result.detections, compute_groups(client, image, "boxes"))
    (best,) = client.infer([IMAGE], "boxes", tile_size=50, tile_overlap=0.2, top_k=3)
    assert best.detections == results[0].detections[:3]
    assert client.infer([IMAGE], "masks", tile_size=50, min_score=1)[0].to_dict() == {
        "detections": []
    }


def test_a_models_default_tiles_apply_to_each_region(client):
    regions = [(0, 0, WIDTH, HEIGHT), (30, 20, 100, 60)]
    predictions = infer_regions(client, IMAGE, regions, "boxes")
    for (left, top, width, height), prediction in zip(regions, predictions, strict=True):
        tiles = [(left + x, top + y, w, h) for x, y, w, h in list_tiles(width, height, 64, 0.5)]
        groups = compute_groups(client, IMAGE, "boxes", [*tiles, (left, top, width, height)])
        check_boxes(prediction.detections, groups)


def test_merged_masks_are_unions(client):
    (result,), groups = (
        client.infer([IMAGE], "masks", tile_size=50),
        compute_groups(client, IMAGE, "masks"),
    )
    check_boxes(result.detections, groups)
    for detection, group in zip(result.detections, groups, strict=True):
        np.testing.assert_array_equal(render_masks([detection]), render_masks(group))


def test_each_merged_keypoint_is_the_best_of_its_group(client):
    (result,) = client.infer([IMAGE], "keypoints", tile_size=50)
    groups = compute_groups(client, IMAGE, "keypoints")
    for detection, group in zip(result.detections, groups, strict=True):
        points = np.array([member.keypoints for member in group])
        expected = points[points[..., 2].argmax(axis=0), [0, 1]]
        np.testing.assert_allclose(detection.keypoints, expected, atol=1e-3)


def test_oriented_boxes_are_suppressed_by_their_rotated_overlap(client):
    def compute_rotated_overlap(first, second):
        corners = [np.float32(each.oriented_box.get_corners()) for each in (first, second)]
        return cv2.intersectConvexConvex(*corners)[0] / min(map(cv2.contourArea, corners))

    kept = client.infer([IMAGE], "oriented", tile_size=50)[0].detections
    candidates = [
        d for p in infer_regions(client, IMAGE, REGIONS, "oriented") for d in p.detections
    ]
    assert 5 < len(kept) < len(candidates)
    for candidate in candidates:
        better = [
            d for d in kept if d.index == candidate.index and d.score > candidate.score + 1e-5
        ]
        overlap = max((compute_rotated_overlap(candidate, each) for each in better), default=0)
        is_kept = any(np.allclose(d.oriented_box, candidate.oriented_box, atol=1e-3) for d in kept)
        assert overlap < 0.57 if is_kept else overlap > 0.43


def test_each_pixel_of_a_stitched_map_is_from_the_tile_that_it_is_deepest_in(client):
    (result,) = client.infer([encode_png(IMAGE)], "segmenter", tile_size=50)
    expected, best_depths = np.zeros((HEIGHT, WIDTH)), np.full((HEIGHT, WIDTH), np.inf)
    rows, columns = np.indices((HEIGHT, WIDTH)) + 0.5
    tiles = infer_regions(client, IMAGE, REGIONS[:-1], "segmenter")
    for (x, y, w, h), tile in zip(REGIONS, tiles, strict=False):
        distances = np.hypot(columns - x - w / 2, rows - y - h / 2)
        window = np.s_[y : y + h, x : x + w]
        expected[window] = np.where(
            (distances <= best_depths)[window], tile.segmentation, expected[window]
        )
        best_depths = np.minimum(best_depths, distances)
    np.testing.assert_array_equal(result.segmentation, expected)
    # Tiles of the input's size need no resize, so the map is exact.
    regions = [(3, 5, 99, 70), (0, 0, WIDTH, HEIGHT)]
    maps = infer_regions(client, IMAGE, regions, "segmenter", tile_size=32)
    for (x, y, w, h), prediction in zip(regions, maps, strict=True):
        np.testing.assert_array_equal(
            prediction.segmentation, IMAGE[y : y + h, x : x + w].argmax(axis=2)
        )


def test_steps_can_be_tiled_and_can_return_masks_and_maps(client):
    (result,) = client.infer([IMAGE], "tiled")
    detections = result.detections
    assert_similar(result, client.infer([IMAGE], "masks", tile_size=50)[0])
    assert_similar(result.steps["map"], client.infer([IMAGE], "segmenter", tile_size=50)[0])
    for name, model, count, options in [
        ("pixels", "embedder", 100, {}),
        ("parts", "boxes", 3, {"tile_size": 16}),
        ("crop_map", "segmenter", 9, {}),
    ]:
        predictions = infer_regions(client, IMAGE, detections[:count], model, **options)
        for detection, prediction in zip(detections, predictions, strict=False):
            assert_similar(detection.steps[name], prediction)
    assert_similar(
        client.infer([IMAGE], "tiled", tile_size=0)[0], client.infer([IMAGE], "masks")[0]
    )


def test_open_inference_returns_tiled_results(client, tile_server):
    def infer_tensors(model, **parameters):
        case = build_image_case(model, [encode_png(IMAGE)] * 2, parameters=parameters)
        stub = create_inference_stub(tile_server)
        return parse_output_arrays(stub.ModelInfer(build_grpc_request(case)))

    (result,) = client.infer([IMAGE], "tiled")
    boxes, count = [d.box for d in result.detections], len(result.detections)
    tensors = infer_tensors("masks", tile_size=50, top_k=count + 1)
    np.testing.assert_allclose(tensors["BOXES"][1], [*boxes, Box(0, 0, 0, 0)], atol=1e-3)
    assert tensors["CLASSES"][1, -1] == -1
    tensors = infer_tensors("tiled")
    np.testing.assert_allclose(tensors["objects.BOXES"][1, :count], boxes, atol=1e-3)
    np.testing.assert_array_equal(tensors["map.SEGMENTATION"][1], result.steps["map"].segmentation)
    assert tensors["crop_map.PARENT"].tolist() == [[row, i] for row in (0, 1) for i in range(9)]


def test_the_networks_own_tensors_are_never_tiled(client, tile_server):
    inputs = {"image": np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype(np.float32)}
    outputs = client.infer_tensors(inputs, "boxes", outputs=["output0", "SCORES"])
    assert outputs["SCORES"].shape == (1, 300)
    np.testing.assert_allclose(outputs["SCORES"][0, 0], outputs["output0"][0, 4:].max())
    case = build_image_case("boxes", [encode_png(IMAGE)], outputs=[build_output("output0")])
    method = create_inference_stub(tile_server).ModelInfer
    assert "a tiled image has no logits" in get_rpc_error(method, build_grpc_request(case))[1]


def crop_upright(box, padding):
    """Return the crop of an oriented box, and a matrix from its pixels to the image's."""
    rotation, size = np.exp(1j * box.angle), np.rint(np.multiply(box[2:4], 1 + 2 * padding))
    centre = complex(*box[:2]) / rotation
    origin = complex(*np.rint([centre.real, centre.imag] - size / 2)) * rotation
    cos, sin = rotation.real, rotation.imag
    matrix = np.array([[cos, -sin, origin.real], [sin, cos, origin.imag]])
    # OpenCV's coordinates are those of pixel centres.
    shifted = np.column_stack([matrix[:, :2], matrix @ (0.5, 0.5, 1) - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(IMAGE, shifted, size.astype(int), flags=flags), matrix, shifted


def test_oriented_boxes_are_cropped_upright_and_results_are_mapped_back(client):
    (result,) = client.infer([IMAGE], "rotated")
    assert len(result.detections) == 4
    for detection in result.detections:
        crop, matrix, shifted = crop_upright(detection.oriented_box, 0.5)
        steps, (expected,) = detection.steps, client.infer([crop], "embedder")
        assert abs(steps["embedder"].embedding - expected.embedding).max() <= 3

        def find_pair(model, steps=steps, crop=crop):
            """Return the step's best detection, and the same one in the crop's pixels."""
            actual, candidates = (
                steps[model].detections[0],
                client.infer([crop], model)[0].detections,
            )
            return actual, min(candidates, key=lambda each: abs(each.score - actual.score))

        actual, expected = find_pair("keypoints")
        points = cv2.transform(expected.keypoints[None, :, :2], matrix)[0]
        np.testing.assert_allclose(actual.keypoints[:, :2], points, atol=2)
        actual, expected = find_pair("oriented")
        corners = cv2.transform(np.array([expected.oriented_box.get_corners()]), matrix)[0]
        enclosing = np.clip([corners.min(axis=0), corners.max(axis=0)], 0, (WIDTH, HEIGHT))
        np.testing.assert_allclose(actual.box, enclosing.ravel(), atol=2)
        np.testing.assert_allclose(actual.oriented_box[:2], corners.mean(axis=0), atol=2)
        (inner,) = client.infer([crop_upright(actual.oriented_box, 0)[0]], "embedder")
        assert abs(actual.steps["inner"].embedding - inner.embedding).max() <= 3
        actual, expected = find_pair("masks")
        mask = render_masks([expected], *crop.shape[1::-1]).astype(np.uint8)
        mask = cv2.warpAffine(mask, shifted, (WIDTH, HEIGHT), flags=cv2.INTER_NEAREST)
        assert (render_masks([actual]) != mask).sum() <= 0.2 * mask.sum() + 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            "embedder",
            {"tile_size": 50},
            "for detection and segmentation, and the task is embedding",
        ),
        ("masks", {"tile_overlap": 0.5}, "tile_overlap needs a tile_size"),
        ("boxes", {"tile_overlap": 0.95}, "tile_overlap is 0.95; it must be from 0 to 0.9"),
        ("boxes", {"tile_size": 65_536}, "tile_size is 65536; the limit is 65535"),
        ("boxes", {"logits": True}, "a tiled image has no logits"),
    ],
)
def test_invalid_tile_options_fail_the_call(client, model, options, message):
    with pytest.raises(FramelaneError, match=message):
        client.infer([IMAGE], model, **options)


def test_an_image_with_too_many_tiles_fails_alone(client):
    large, small = client.infer([IMAGE, IMAGE[:4, :4]], "masks", tile_size=2)
    assert large.error.startswith("the image has 4800 tiles; the limit is 4096")
    assert small.error is None
    (result,) = client.infer(
        [create_block_image(0, 320, 240)], "masks", tile_size=50, tile_overlap=0.9
    )
    assert "the limit is 1000000, 10 times --max-pixels" in result.error
