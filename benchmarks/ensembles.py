"""Measures a detector and a classifier on 1080p JPEGs, as an ensemble and as two calls.

    python -m benchmarks.ensembles PHOTOS DETECTOR CLASSIFIER [-- ARGUMENTS OF framelane serve]

The ceiling is the rate at which the two engines alone could run the same frames and crops.
"""

import asyncio
import contextlib
import functools
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.apis import Unary
from benchmarks.compare.inputs import FULL_HD, _encode_jpeg, _resize_photo
from benchmarks.load import LoadConfig, LoadGenerator, create_parser, parse_arguments, read_photos
from benchmarks.rates import measure_steady_rate, start_server
from framelane import Client
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.ensembles import infer_regions, write_ensemble

STEPS = (
    {"name": "objects", "model": "detector"},
    {"name": "kind", "model": "classifier", "parent": "objects"},
)


@dataclass(frozen=True)
class OneCall(Unary):
    crop_count: int = 0

    def build_request(self, images, model):
        outputs = pb.Outputs(top_k=self.crop_count, min_score=0)
        return (
            super().build_request(images, model)
            + pb.InferRequest(outputs=outputs).SerializeToString()
        )

    def count_crops(self, result):
        return sum(bool(each.steps["kind"].classes) for each in result.predictions[0].detections)

    def check_response(self, response, expected):
        return [
            result.error.message
            or ("OK" if self.count_crops(result) == self.crop_count else "WRONG")
            for result in pb.InferResponse.FromString(response).results
        ]


class TwoCalls(OneCall):
    """Sends the frames to the detector, and again to the classifier with the boxes as regions."""

    def count_crops(self, result):
        return len(result.predictions)

    @contextlib.asynccontextmanager
    async def open_connection(self, address):
        async with super().open_connection(address) as send_request:

            async def send_both(data, timeout):  # noqa: ASYNC109
                response = pb.InferResponse.FromString(await send_request(data, timeout=timeout))
                request = pb.InferRequest.FromString(data)
                request.model = "classifier"
                request.ClearField("outputs")
                for image, result in zip(request.images, response.results, strict=True):
                    for box in result.predictions[0].detections:
                        x, y = int(box.left), int(box.top)
                        width, height = math.ceil(box.right) - x, math.ceil(box.bottom) - y
                        image.regions.add(x=x, y=y, width=width or 1, height=height or 1, clip=True)
                return await send_request(request.SerializeToString(), timeout=timeout)

            yield lambda data, timeout: asyncio.ensure_future(send_both(data, timeout))


def check_crops(address, files, crop_count):
    """Compare the ensemble's classes with those of its boxes as regions. Return their mean area."""
    with Client(address) as client:
        results, areas = client.infer(files, "ensemble", top_k=crop_count, min_score=0), []
        for file, result in zip(files, results, strict=True):
            expected = infer_regions(client, file, result.detections, "classifier")
            for detection, prediction in zip(result.detections, expected, strict=True):
                best, (left, top, right, bottom) = detection.steps["kind"].classes[0], detection.box
                scores = {each.index: each.score for each in prediction.classes}
                assert abs(scores.get(best.index, 0) - best.score) < 0.03, (best, scores)
                areas.append((right - left) * (bottom - top))
    return sum(areas) / len(areas)


def create_files(directory):
    return [_encode_jpeg(_resize_photo(photo, FULL_HD)) for photo in read_photos(directory, 16)]


def measure_rate(server, files, api_type, options):
    model, api = (
        "ensemble" if api_type is OneCall else "detector",
        api_type(crop_count=options.crops),
    )
    config = LoadConfig(model, options.processes, in_flight=options.in_flight, api=api)
    load = LoadGenerator(server.address, files, config, expected=files)
    check = functools.partial(check_crops, server.address, files[:2], options.crops)
    return measure_steady_rate(api_type.__name__, server, load, options.seconds, check)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("detector")
    parser.add_argument("classifier")
    parser.add_argument("--crops", type=int, default=10, help="for each frame")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--in-flight", type=int, default=32, help="concurrent 16-image requests")
    options, serve_arguments = parse_arguments(parser)
    models = options.detector, options.classifier
    get_files = functools.partial(create_files, options.photos)
    with tempfile.TemporaryDirectory() as directory:
        ensemble = write_ensemble(Path(directory, "ensemble"), *STEPS)
        arguments = f"detector={models[0]}", f"classifier={models[1]}", ensemble, *serve_arguments
        with start_server(arguments, options.device, models, get_files) as (server, files, rates):
            area = check_crops(server.address, files[:4], options.crops)
            print(
                f"A frame has {sum(map(len, files)) // len(files)} bytes, a crop {area:.0f} pixels"
            )
            rate = measure_rate(server, files, OneCall, options)
            if rates:
                ceiling = 1 / (1 / rates[0] + options.crops / rates[1])
                print("Images/s: detector {:.0f}, classifier {:.0f}, decoder {:.0f}".format(*rates))
                print(f"The engines' ceiling is {ceiling:.0f} frames/s: {rate / ceiling:.0%}")
            ratio = rate / measure_rate(server, files, TwoCalls, options)
            print(f"The ensemble has {ratio:.2f} times the rate of two calls")


if __name__ == "__main__":
    sys.exit(main())
