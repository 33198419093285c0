"""The models of `repository.py` for Triton's Python back end, the only one in PyTriton's wheel."""

import io

import numpy as np
import triton_python_backend_utils as triton
from PIL import Image, UnidentifiedImageError


def run_sums(inputs, version):
    return {"SUM": version * (inputs["A"] + inputs["B"]).astype("f4"), "NEGATED": -inputs["B"]}


def run_negate(inputs, _version):
    return {"Y": -inputs["X"]}


run_planes = run_negate


def run_types(inputs, _version):
    return {f"{name}_OUT": array for name, array in inputs.items()}


def run_colours(inputs, _version):
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in inputs["IMAGE"].ravel()]
    means = np.array([np.mean(image, axis=(0, 1)) for image in images], "f4")
    return {"CLASSES": np.argsort(-means).astype("i4"), "SCORES": -np.sort(-means)}


class TritonPythonModel:
    def initialize(self, arguments):
        self.run_model = globals()["run_" + arguments["model_name"]]
        self.version = int(arguments["model_version"])

    def execute(self, requests):
        return [self.handle_request(request) for request in requests]

    def handle_request(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            outputs = self.run_model(inputs, self.version)
        except UnidentifiedImageError:
            error = triton.TritonError("not an image", triton.TritonError.INVALID_ARG)
            return triton.InferenceResponse(error=error)
        return triton.InferenceResponse([triton.Tensor(*item) for item in outputs.items()])
