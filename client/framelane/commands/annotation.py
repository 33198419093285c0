"""Draws a result on its image: maps, masks, boxes, keypoints and labels."""

from __future__ import annotations

import colorsys
import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from framelane.flags import printable
from framelane.results import Class, Detection, Prediction, Result

_MAX_LABEL_CHARACTERS = 60
_MASK_ALPHA = 110
_MIN_KEYPOINT_SCORE = 0.5
_MIN_LABELLED_AREA_FRACTION = 0.01
# From the lowest depth value to the highest, in order of increasing luminance.
_DEPTH_COLOURS = [(10, 5, 40), (90, 25, 120), (200, 60, 100), (250, 150, 70), (255, 245, 180)]
_COCO_KEYPOINT_COUNT = 17
# Chains of keypoint indices: the face, the arms and shoulders, the legs and hips, and the sides.
_COCO_SKELETON = [(3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12)]

_load_font = functools.cache(ImageFont.load_default)


def is_drawable(result: Result) -> bool:
    """Return False for a result that has only embeddings or tensors."""
    return any(
        prediction.classes or (prediction.embedding is None and not prediction.tensors)
        for prediction in _get_root_predictions(result)
    )


def draw_result(image: Image.Image, result: Result) -> None:
    """Annotate the upright RGB `image` in place."""
    canvas = _Canvas(image)
    predictions = _get_root_predictions(result)
    for prediction in predictions:
        if (depth := prediction.depth) is not None:
            canvas.draw_depth(depth)
    for prediction in predictions:
        if (class_map := prediction.segmentation) is not None:
            canvas.draw_class_map(class_map, prediction.classes)
    detections = [d for prediction in predictions for d in _iterate_detections(prediction)]
    for draw_part in canvas.draw_mask, canvas.draw_box, canvas.draw_keypoints:
        for detection in detections:
            draw_part(detection)
    for detection in detections:
        canvas.draw_detection_label(detection)
    bottom = 0.0
    for top_class in _get_top_classes(predictions):
        bottom += canvas.label_height
        canvas.draw_label(0, bottom, _format_label(top_class), top_class.index)


def get_class_colour(index: int) -> tuple[int, ...]:
    """Return a class's RGB colour. Golden-ratio hue steps keep adjacent classes distinct."""
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.6, 1))


class _Canvas:
    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self._draw = ImageDraw.Draw(image)
        self._line_width = max(2, max(image.size) // 400)
        self._font = _load_font(7 * self._line_width)
        self.label_height = 10 * self._line_width

    def draw_depth(self, depth: NDArray[np.floating]) -> None:
        values = np.nan_to_num(depth.astype(np.float32), posinf=0, neginf=0)
        low, high = np.percentile(values[::4, ::4], (1, 99))
        levels = np.clip((values - low) * (255 / ((high - low) or 1)), 0, 255).astype(np.uint8)
        stops = np.linspace(0, 255, len(_DEPTH_COLOURS))
        channels = [np.interp(range(256), stops, c) for c in zip(*_DEPTH_COLOURS, strict=True)]
        palette = np.stack(channels, axis=1).astype(np.uint8)
        self._image.paste(Image.fromarray(palette[levels]))

    def draw_class_map(self, class_map: NDArray[np.uint16], classes: list[Class]) -> None:
        palette = np.array(list(map(get_class_colour, range(int(class_map.max()) + 1))), np.uint8)
        colours = Image.fromarray(palette[class_map])
        self._image.paste(colours, mask=Image.new("L", colours.size, _MASK_ALPHA))
        stride = max(class_map.shape) // 128 + 1
        samples = class_map[::stride, ::stride]
        labels = {entry.index: entry.label for entry in classes}
        areas = np.bincount(samples.ravel())
        for index in np.flatnonzero(areas >= _MIN_LABELLED_AREA_FRACTION * samples.size).tolist():
            y, x = _find_interior_point(samples == index) * stride
            text = _truncate_label(labels.get(index) or f"class {index}")
            left = x - self._font.getlength(text) / 2
            self.draw_label(left, y + self.label_height / 2, text, index)

    def draw_mask(self, detection: Detection) -> None:
        if (mask := detection.mask) is not None and mask.size:
            alpha = Image.fromarray(mask * np.uint8(_MASK_ALPHA))
            colour = get_class_colour(_get_colour_index(detection))
            self._image.paste(colour, detection.mask_origin, alpha)

    def draw_box(self, detection: Detection) -> None:
        colour = get_class_colour(_get_colour_index(detection))
        if oriented_box := detection.oriented_box:
            corners = oriented_box.get_corners()
            self._draw.line([*corners, *corners[:2]], colour, self._line_width, "curve")
        else:
            left, top, right, bottom = detection.box
            box = left, top, max(left, right), max(top, bottom)
            self._draw.rectangle(box, outline=colour, width=self._line_width)

    def draw_keypoints(self, detection: Detection) -> None:
        if (keypoints := detection.keypoints) is None:
            return
        points = {
            index: (x, y)
            for index, (x, y, score) in enumerate(keypoints.tolist())
            if score >= _MIN_KEYPOINT_SCORE
        }
        colour = get_class_colour(_get_colour_index(detection))
        for chain in _COCO_SKELETON if len(keypoints) == _COCO_KEYPOINT_COUNT else ():
            for start, end in itertools.pairwise(chain):
                if start in points and end in points:
                    self._draw.line([points[start], points[end]], colour, self._line_width)
        for index, point in points.items():
            self._draw.circle(point, 1.5 * self._line_width, get_class_colour(index), "black")

    def draw_detection_label(self, detection: Detection) -> None:
        texts = [
            _format_label(detection),
            *map(_format_label, _get_top_classes(detection.steps.values())),
        ]
        prefix = "" if detection.track_id is None else f"#{detection.track_id} "
        left, top = detection.box[:2]
        if oriented_box := detection.oriented_box:
            left, top = min(oriented_box.get_corners(), key=lambda corner: corner[1])
        self.draw_label(left, top, prefix + " | ".join(texts), _get_colour_index(detection))

    def draw_label(self, left: float, bottom: float, text: str, colour_index: int) -> None:
        """The label is moved as needed to lie inside the image."""
        width = self._font.getlength(text) + 2 * self._line_width
        left = max(min(left, self._image.width - width), 0)
        top = max(min(bottom, self._image.height) - self.label_height, 0)
        box = left, top, left + width, top + self.label_height
        self._draw.rectangle(box, get_class_colour(colour_index))
        self._draw.text(
            (left + self._line_width, top + self._line_width), text, "black", self._font
        )


def _get_root_predictions(result: Result) -> list[Prediction]:
    return list(result.steps.values()) or result.predictions


def _get_top_classes(predictions: Iterable[Prediction]) -> list[Class]:
    return [p.classes[0] for p in predictions if p.classes and p.segmentation is None]


def _iterate_detections(prediction: Prediction) -> Iterator[Detection]:
    """Yield in drawing order: by ascending score, and each parent before its children."""
    for detection in reversed(prediction.detections):
        yield detection
        for child in detection.steps.values():
            yield from _iterate_detections(child)


def _get_colour_index(detection: Detection) -> int:
    return detection.index if detection.track_id is None else detection.track_id


def _format_label(entry: Class | Detection) -> str:
    return f"{_truncate_label(entry.label)} {entry.score:.2f}"


def _truncate_label(label: str) -> str:
    return printable(label)[:_MAX_LABEL_CHARACTERS]


def _find_interior_point(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the row and column of a pixel that repeated erosion removes last."""
    while True:
        padded = np.pad(mask, 1)
        eroded = mask & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
        if not eroded.any():
            points = np.argwhere(mask)
            return np.asarray(points[len(points) // 2])
        mask = eroded
