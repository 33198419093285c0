"""Inputs of the `wide` sections: images derived from COCO photos, and a synthetic detector."""

import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import helper
from PIL import Image

from benchmarks.load import read_photos
from framelane import File, Pixels, Region
from tests.support.model_directories import make_model, write_image_model

THUMBNAIL, VGA, FULL_HD, CAMERA = (160, 120), (640, 480), (1920, 1080), (4000, 3000)
REGIONS = [Region(220 * x, 120 * y, 192, 224) for x in range(8) for y in range(8)]
_UNSUPPORTED_FILES = ("jpeg_12bit.jpg",)  # Neither Pillow nor the server can decode these.


def generate_inputs(data_directory):
    """Return a list of distinct images for each kind of input."""
    coco = read_photos(data_directory / "coco")
    format_paths = sorted(data_directory.glob("formats/*.jpg"))
    specs = {  # Count, size and conversion from RGB.
        "thumbnails": (48, THUMBNAIL, _encode_jpeg),
        "1080p": (16, FULL_HD, _encode_jpeg),
        "12 MP": (4, CAMERA, _encode_jpeg),
        "progressive": (16, VGA, lambda rgb: _encode_jpeg(rgb, progressive=True)),
        "png": (16, VGA, lambda rgb: _encode_file(rgb, "PNG")),
        "rgb": (16, (224, 224), lambda rgb: rgb),
        "rgb 1080p": (2, FULL_HD, lambda rgb: rgb),
        "nv12": (4, FULL_HD, _convert_to_nv12),
    }

    def create_image(file, size, convert):
        return convert(_resize_photo(file, size))

    with ThreadPoolExecutor() as pool:
        futures = {
            kind: [pool.submit(create_image, file, size, convert) for file in coco[:count]]
            for kind, (count, size, convert) in specs.items()
        }
    images = {kind: [future.result() for future in futures[kind]] for kind in specs}
    return images | {
        "coco": coco,
        "formats": [p.read_bytes() for p in format_paths if p.name not in _UNSUPPORTED_FILES],
        "regions": [File(file, REGIONS) for file in images["1080p"]],
    }


def _resize_photo(file, size):
    """Return RGB pixels. Upscaling adds noise, so that they compress like a camera's output."""
    photo = Image.open(io.BytesIO(file)).convert("RGB")
    rgb = np.asarray(photo.resize(size))
    if size <= VGA:
        return rgb
    noise = np.random.default_rng(0).integers(-6, 7, (*size[::-1], 1), np.int16)
    return (rgb + noise).clip(0, 255).astype(np.uint8)


def _encode_file(rgb, file_format, **options):
    Image.fromarray(rgb).save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def _encode_jpeg(rgb, **options):
    return _encode_file(rgb, "JPEG", quality=90, **options)


def _convert_to_nv12(rgb):
    yuv = np.asarray(Image.fromarray(rgb).convert("YCbCr"))
    planes = np.vstack([yuv[..., 0], yuv[::2, ::2, 1:].reshape(len(yuv) // 2, -1)])
    return Pixels(planes, "nv12", full_range=True)


def write_yolo_model(directory):
    """Write a random model with YOLOv8's signature: 640 × 640, 8,400 anchors and 80 classes.

    The network is cheaper than the smallest real one, so post-processing has a larger effect.
    """
    rng, nodes, weights, heads, centres = np.random.default_rng(0), [], {}, [], []

    def add_node(op_type, *operands, **attributes):
        """Each operand is a tensor name, or an array that becomes an initializer."""
        name = f"n{len(nodes)}"
        arrays = {f"{name}_{i}": o for i, o in enumerate(operands) if not isinstance(o, str)}
        weights.update({k: a.astype("f4") if a.dtype == float else a for k, a in arrays.items()})
        names = [o if isinstance(o, str) else f"{name}_{i}" for i, o in enumerate(operands)]
        nodes.append(helper.make_node(op_type, names, [name], **attributes))
        return name

    def add_convolution(source, in_channels, out_channels, kernel_size, stride, gain):
        shape = out_channels, in_channels, kernel_size, kernel_size
        weight = rng.normal(0, gain / (kernel_size * in_channels**0.5), shape)
        weight -= weight.mean((1, 2, 3), keepdims=True)  # Responds to edges, not to brightness.
        return add_node("Conv", source, weight, strides=[stride] * 2, pads=[kernel_size // 2] * 4)

    features = "image"
    for level, channels in enumerate(itertools.pairwise((3, 16, 32, 64, 128, 256)), start=1):
        features = add_node("Tanh", add_convolution(features, *channels, 3, 2, 1.5))
        features = add_node("Tanh", add_convolution(features, channels[1], channels[1], 3, 1, 1.2))
        if level >= 3:
            head = add_convolution(features, channels[1], 84, 1, 1, 2.0)
            heads.append(add_node("Reshape", head, np.array([0, 84, -1])))
            centres.append(np.mgrid[0 : 640 : 2**level, 0 : 640 : 2**level][::-1].reshape(2, -1))
    bias, gains, offsets = np.zeros((84, 1)), np.ones((84, 1)), np.zeros((84, 8400))
    bias[4:], gains[:4, 0], offsets[:2] = -3.8, (8, 8, 200, 200), np.hstack(centres)
    activations = add_node("Sigmoid", add_node("Add", add_node("Concat", *heads, axis=2), bias))
    output = add_node("Add", add_node("Mul", activations, gains), offsets)
    inputs = {"image": ("float32", ["N", 3, 640, 640])}
    graph = make_model(nodes, inputs, {output: ("float32", ["N", 84, 8400])}, weights)
    extra_toml = 'labels = "labels.txt"\n[detection]\nlayout = "yolov8"'
    preprocess = {"fit": "letterbox", "pad_value": 114, "resizer": "opencv", "std": 255}
    write_image_model(directory, graph, task="detection", extra_toml=extra_toml, **preprocess)
    (directory / "labels.txt").write_text("".join(f"class {index}\n" for index in range(80)))
    return directory
