"""A typical KServe client program. Usage: grpc|rest ADDRESS PNG

It runs in KServe's environment, against the models of `repository.py`.
"""

import asyncio
import base64
import functools
import sys
from pathlib import Path

import kserve
import numpy as np
from kserve.protocol.infer_type import RequestedOutput

PROTOCOL, ADDRESS, PNG = sys.argv[1:]
A = np.array([[0.5, 3.25, -1, 2]], "f4")
B = np.array([[1, 2, 3, 4]], "i4")
FILE = Path(PNG).read_bytes()  # A solid image of the colour (10, 200, 30).


def build_input(name, datatype, array, binary):
    tensor = kserve.InferInput(name, list(array.shape), datatype)
    tensor.set_data_from_numpy(array, binary_data=binary)
    return tensor


async def main():
    if PROTOCOL == "grpc":
        client, url_arguments, file = kserve.InferenceGRPCClient(ADDRESS), (), FILE
    else:
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        url_arguments, file = (f"http://{ADDRESS}",), base64.b64encode(FILE).decode()

    async def infer(model, inputs, **fields):
        call = functools.partial(
            client.infer, *url_arguments, kserve.InferRequest(model, inputs, **fields)
        )
        response = await (call(model_name=model) if url_arguments else call())
        return {output.name: output.as_numpy().tolist() for output in response.outputs}

    async with client:
        assert await client.is_server_live(*url_arguments)
        assert await client.is_server_ready(*url_arguments)
        assert await client.is_model_ready(*url_arguments, "sums")
        assert not await client.is_model_ready(*url_arguments, "other")
        for binary in (False, True):
            inputs = [build_input("A", "FP32", A, binary), build_input("B", "INT32", B, binary)]
            expected = {"SUM": (2 * (A + B)).tolist(), "NEGATED": (-B).tolist()}
            assert await infer("sums", inputs) == expected
        outputs = [RequestedOutput("NEGATED", parameters={"binary_data": True})]
        assert await infer("sums", inputs, request_outputs=outputs) == {"NEGATED": (-B).tolist()}
        for image in (
            kserve.InferInput("IMAGE", [1, 1], "BYTES", [file]),
            build_input("IMAGE", "BYTES", np.array([[FILE]], object), binary=True),
        ):
            expected = {"CLASSES": [[1, 2, 0]], "SCORES": [[200, 30, 10]]}
            assert await infer("colours", [image]) == expected


asyncio.run(main())
print("passed")
