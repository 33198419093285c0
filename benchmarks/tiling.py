"""Measures a detector on 24-megapixel JPEGs in tiles, against its engine and against SAHI.

    python -m benchmarks.tiling PHOTOS DETECTOR [--sahi TYPE PATH] [-- ARGUMENTS OF framelane serve]

`--sahi` names the same model for SAHI, as in `ultralytics yolo11n.pt`.
"""

import functools
import io
import sys
import time
from dataclasses import dataclass

from PIL import Image

from benchmarks.apis import Unary
from benchmarks.load import LoadConfig, LoadGenerator, create_parser, parse_arguments, read_photos
from benchmarks.rates import measure_steady_rate, start_server
from framelane import Client
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.frames.tiles import TileGrid

SIZE = 6000, 4000
MIN_SCORE = 0.25


@dataclass(frozen=True)
class TiledCall(Unary):
    """An expected result is a detection count. Rounding moves a few scores across the threshold."""

    tile_size: int = 0

    def build_request(self, images, model):
        outputs = pb.Outputs(tile_size=self.tile_size, min_score=MIN_SCORE)
        return (
            super().build_request(images, model)
            + pb.InferRequest(outputs=outputs).SerializeToString()
        )

    def check_response(self, response, expected):
        return [
            result.error.message
            or (
                "OK"
                if abs(len(result.predictions[0].detections) - count) <= 3 + count / 20
                else "WRONG"
            )
            for result, count in zip(
                pb.InferResponse.FromString(response).results, expected, strict=True
            )
        ]


def create_mosaic(photos, columns, rows, size):
    """Return a JPEG of `photos` in a grid, each stretched to its cell, and the cells' size."""
    mosaic, cell_size = Image.new("RGB", size), (size[0] // columns, size[1] // rows)
    for index in range(columns * rows):
        photo = Image.open(io.BytesIO(photos[index % len(photos)])).convert("RGB")
        row, column = divmod(index, columns)
        mosaic.paste(photo.resize(cell_size), (column * cell_size[0], row * cell_size[1]))
    mosaic.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue(), cell_size


def load_sahi_model(model_type, path, device, min_score):
    from sahi import AutoDetectionModel

    return AutoDetectionModel.from_pretrained(
        model_type, model_path=path, device=device, confidence_threshold=min_score
    )


def run_sahi(model, file, tile_size, **options):
    """Return a row of class index, score, left, top, right and bottom for each detection."""
    from sahi.predict import get_sliced_prediction

    image = Image.open(io.BytesIO(file))
    result = get_sliced_prediction(image, model, tile_size, tile_size, verbose=0, **options)
    return [
        (each.category.id, each.score.value, *each.bbox.to_xyxy())
        for each in result.object_prediction_list
    ]


def measure_sahi_rate(model, file, tile_size):
    """Return the better rate of a large batch size and of SAHI's default. `model` must be warm."""
    rates = []
    for batch_size in (32, 1):
        start = time.monotonic()
        count = len(run_sahi(model, file, tile_size, batch_size=batch_size))
        rates.append(1 / (time.monotonic() - start))
        print(f"SAHI in batches of {batch_size}: {rates[-1]:.2f} images/s, {count} detections")
    return max(rates)


def create_files(directory):
    photos = read_photos(directory)
    return [create_mosaic(ordered, 10, 8, SIZE)[0] for ordered in (photos, photos[::-1])]


def measure_rate(server, files, tile_size, in_flight, max_process_count, seconds):
    with Client(server.address) as client:
        results = client.infer(files, "detector", tile_size=tile_size, min_score=MIN_SCORE)
    assert not any(result.error for result in results), results
    counts, api = [len(result.detections) for result in results], TiledCall(tile_size=tile_size)
    process_count = min(in_flight, max_process_count)
    config = LoadConfig(
        "detector", process_count, images_per_request=1, in_flight=in_flight, api=api
    )
    name = f"{len(files[0]) / 1e6:.1f} MB with {counts[0]} detections, {in_flight} in flight"
    return measure_steady_rate(
        name, server, LoadGenerator(server.address, files, config, counts), seconds
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("detector")
    parser.add_argument("--sahi", nargs=2, metavar=("TYPE", "PATH"))
    parser.add_argument("--tile-size", type=int, default=640)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--in-flight", type=int, default=12, help="concurrent one-image requests")
    options, serve_arguments = parse_arguments(parser)
    tile_size, get_files = options.tile_size, functools.partial(create_files, options.photos)
    arguments, models = (f"detector={options.detector}", *serve_arguments), [options.detector]
    with start_server(arguments, options.device, models, get_files) as (server, files, rates):
        rate, serial_rate = (
            measure_rate(server, files, tile_size, in_flight, options.processes, options.seconds)
            for in_flight in (options.in_flight, 1)
        )
    if rates:
        pass_count = TileGrid.from_region([0, 0, *SIZE], tile_size, 0.2).tile_count + 1
        print("Alone: engine {:.0f} tiles/s, decoder {:.0f} images/s".format(*rates))
        print(f"At {pass_count} passes an image: {rate * pass_count / rates[0]:.0%} of the engine")
    if options.sahi:
        model = load_sahi_model(*options.sahi, options.device, MIN_SCORE)
        run_sahi(model, files[0], tile_size, batch_size=32)
        sahi_rate = measure_sahi_rate(model, files[0], tile_size)
        print(f"{rate / sahi_rate:.1f} times SAHI; {serial_rate / sahi_rate:.1f} with 1 in flight")


if __name__ == "__main__":
    sys.exit(main())
