"""Expected values, computed with Pillow and OpenCV instead of the server's pixel code."""

import io

import cv2
import numpy as np
from PIL import Image, ImageOps

PILLOW_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}
OPENCV_FILTERS = {
    "nearest": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
}
# The weights of red and of blue in luma.
LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}


def create_test_image(width, height, seed=0):
    """Returns a smooth RGB image with no rotational or mirror symmetry."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(corners).resize((width, height), Image.Resampling.BICUBIC))


def encode_image(pixels, format_name="JPEG", orientation=None, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if orientation:
        exif = Image.Exif()
        exif[0x0112] = orientation
        options["exif"] = exif.tobytes()
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def decode_image(file):
    """Returns a file's oriented RGB pixels, as a training pipeline reads them."""
    with Image.open(io.BytesIO(file)) as image:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    return np.asarray(image.convert("RGBA" if image.mode == "P" else "RGB"))[..., :3]


def apply_exif_orientation(pixels, orientation):
    """Transposes `pixels` as Pillow does a file with this EXIF `orientation`."""
    height, width = pixels.shape[:2]
    indices = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
    indices.getexif()[0x0112] = orientation
    return pixels.reshape(height * width, -1)[np.asarray(ImageOps.exif_transpose(indices))]


def convert_yuv_to_rgb(y, u, v, matrix="bt601", full_range=False):
    """Inverts the standard's equations from RGB to YCbCr."""
    red, blue = LUMA[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    forward = [luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)]
    height, width = y.shape
    u, v = (plane.repeat(2, 0).repeat(2, 1)[:height, :width] for plane in (u, v))
    black, ranges = (0, (255, 255, 255)) if full_range else (16, (219, 224, 224))
    normalised = (np.dstack([y, u, v]) - np.array([black, 128, 128])) / ranges
    return np.rint(255 * normalised @ np.linalg.inv(forward).T).clip(0, 255).astype(np.uint8)


def resize_image(pixels, width, height, interpolation="bilinear", resizer="pillow"):
    def resize_band(band):
        if resizer == "opencv":
            return cv2.resize(band, (width, height), interpolation=OPENCV_FILTERS[interpolation])
        image = Image.fromarray(band).resize((width, height), PILLOW_FILTERS[interpolation])
        return np.asarray(image)

    return np.dstack(
        [resize_band(np.ascontiguousarray(band)) for band in np.moveaxis(pixels, 2, 0)]
    )


def compute_network_input(settings, rgb):
    """Returns the float64 (height, width, channels) input and its mask, from a full resize."""
    if settings.channels == "grey" and rgb.dtype == np.uint8:
        rgb = np.asarray(Image.fromarray(rgb).convert("L"))[..., None]
    elif settings.channels == "grey":
        rgb = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None]
    elif settings.channels == "bgr":
        rgb = rgb[..., ::-1]
    width, height, left, top = settings.compute_placement(rgb.shape[1], rgb.shape[0])
    resized = resize_image(rgb, width, height, settings.interpolation, settings.resizer)
    rows, columns = np.ogrid[-top : settings.height - top, -left : settings.width - left]
    mask = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    canvas = resized[rows.clip(0, height - 1), columns.clip(0, width - 1)].astype(float)
    canvas[~mask] = settings.pad_value
    mean = np.array(settings.mean) if settings.mean_image is None else settings.mean_image
    values = settings.scale * (canvas - mean) / np.array(settings.std)
    return (values * mask[..., None] if settings.fit == "pad" else values), mask


def assert_images_close(actual, expected, mean=0.5, max_error=2):
    error = np.abs(np.asarray(actual, float) - expected)
    message = f"mean error {error.mean():.3f} and max error {error.max():.3f}, shape {error.shape}"
    assert error.mean() < mean, message
    assert error.max() <= max_error, message


def assert_echoes(prediction, rgb, **tolerances):
    """Asserts that the `echo` model computed `prediction` from `rgb`."""
    assert getattr(prediction, "error", None) is None
    assert_images_close(
        prediction.logits.reshape(32, 48, 3), resize_image(rgb, 48, 32), **tolerances
    )


def remove_huffman_tables(jpeg, table_ids=(0x00, 0x01, 0x10, 0x11)):
    """Remove the DHT segments of `table_ids` from a JPEG of Pillow's, as Motion-JPEG does."""
    segments, offset = [jpeg[:2]], 2
    while (marker := jpeg[offset + 1]) != 0xDA:
        end = offset + 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
        if marker != 0xC4 or jpeg[offset + 4] not in table_ids:
            segments.append(jpeg[offset:end])
        offset = end
    return b"".join(segments) + jpeg[offset:]


def generate_mutations(file, count, max_offset):
    rng = np.random.default_rng(len(file))
    for _ in range(count):
        mutated = bytearray(file)
        for offset in rng.integers(0, min(max_offset, len(file)), rng.integers(1, 4)):
            value = rng.choice([0, 1, 255, rng.integers(256)])
            mutated[offset : offset + rng.choice([0, 1, 1, 1, 1, 3])] = [value]
        yield bytes(mutated)
