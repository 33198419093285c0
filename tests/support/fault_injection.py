"""Injects faults into a real server, and observes its results and probes."""

import numpy as np
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from framelane_proto.inference import inference_pb2, inference_pb2_grpc
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.fake_device import create_tagged_frame
from tests.support.harness import FAULTS_ENV, wait_until


class FaultInjector:
    """Controls the directory that injected/sitecustomize.py describes."""

    def __init__(self, directory):
        self.directory = directory
        self.env = FAULTS_ENV | {"FAULTS": str(directory)}

    def enable_fault(self, name):
        (self.directory / name).touch()

    def disable_fault(self, name):
        (self.directory / name).unlink(missing_ok=True)

    def read_integers(self, name):
        path = self.directory / name
        return list(map(int, path.read_text().split())) if path.exists() else []

    def occupy_lanes(self, server, *tags):
        """Starts a call on a new connection for each tag. They block until `hold` is disabled."""
        self.enable_fault("hold")
        calls = []
        for tag in tags:
            calls.append(send_tagged_frame(server, tag))
            wait_until(lambda: count_pending_frames(server) == len(calls))
        return calls


def send_tagged_frame(server, tag):
    request = pb.InferRequest(images=[create_tagged_frame(tag)], outputs=pb.Outputs(logits=True))
    return server.create_vision_stub().Infer.future(request, timeout=60)


def get_tag_or_status(call):
    """Returns the tag that the model echoed, or else the status of the call or of its frame."""
    if call.code() != StatusCode.OK:
        return call.code()
    (result,) = call.result().results
    if result.HasField("error"):
        return next(code for code in StatusCode if code.value[0] == result.error.code)
    return round(np.frombuffer(result.predictions[0].logits, "<f4").mean())


def count_pending_frames(server):
    return server.get_metric("framelane_busy_lanes") + server.get_metric("framelane_queued_frames")


def get_readiness(server):
    channel = server.open_channel()
    triton = inference_pb2_grpc.GRPCInferenceServiceStub(channel)
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return {
        server.get_http("/readyz")[0] == 200,
        triton.ServerReady(inference_pb2.ServerReadyRequest()).ready,
        health.status == health.SERVING,
    }


def wait_for_replacement(server, name, restart_count=1):
    wait_until(lambda: server.log.count(f"The new {name} is serving") == restart_count)
    wait_until(lambda: get_readiness(server) == {True})
