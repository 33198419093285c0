"""The `wide` sections: every code path against its ceiling, on images that were not tuned for."""

import functools
import os
from importlib.util import find_spec
from pathlib import Path

from benchmarks.apis import GroupedStream, OpenInference, PlainHttp, Rest, Stream, Unary
from benchmarks.compare import ceilings, inputs
from benchmarks.compare.rows import (
    COLUMNS,
    MODEL,
    Traffic,
    format_cells,
    get_default_server,
    measure_client_row,
    measure_device_limits,
    measure_load_row,
    run_traffic,
)
from framelane import Client, MemoryRange, SharedPixels

_SHARED_FRAME_COUNT = 64  # Exceeds any cache.


def run_growth_section(session):
    session.start_table("Growth", *COLUMNS)
    connection_count = 8 * session.options.processes
    for name, traffic in {
        f"{connection_count} connections, 16 x 32, 1 model": Traffic(),
        f"{10 * connection_count} connections": Traffic(connections_per_process=80),
        "160 images per request": Traffic(request_size=160),
    }.items():
        session.run_row(name, measure_load_row, traffic, report_memory=True)


def run_inputs_section(session):
    session.start_table("Inputs", *COLUMNS)
    for name, traffic in {
        "Thumbnails, 160 x 120": Traffic("thumbnails"),
        "1080p JPEG": Traffic("1080p", 8),
        "12-megapixel JPEG": Traffic("12 MP", 1, 64),
        "Progressive JPEG, 640 x 480": Traffic("progressive", 8),
        "PNG, 640 x 480": Traffic("png", 4),
        "JPEGs of every kind": Traffic("formats", 4),
        "Raw RGB, 224 x 224": Traffic("rgb"),
        "Raw RGB, 1080p": Traffic("rgb 1080p", 1),
        "NV12, 1080p": Traffic("nv12", 1, 64),
        f"{len(inputs.REGIONS)} regions of each 1080p JPEG": Traffic("regions", 1, 16),
    }.items():
        session.run_row(name, measure_load_row, traffic)
    session.run_row("Shared memory, 1080p NV12", _measure_shared_memory, on_gpu=False)
    if session.options.device == "cuda":
        session.run_row("CUDA IPC, 1080p NV12", _measure_shared_memory, on_gpu=True)
    session.run_row("One thumbnail at a time, mixed with 12-megapixel JPEGs", _measure_mixed_sizes)


def run_interfaces_section(session):
    session.start_table("Interfaces", *COLUMNS)
    for name, traffic in {
        "Native unary, 16 x 32": Traffic(),
        "Native unary, 1 x 256": Traffic(request_size=1, in_flight=256),
        "Native streams": Traffic("coco", 1, 512, api=Stream(), connections_per_process=4),
        "Open Inference, gRPC": Traffic(api=OpenInference()),
        "Open Inference, REST": Traffic(api=Rest(), connections_per_process=1),
        "Plain HTTP, forms": Traffic(api=PlainHttp(), connections_per_process=1),
    }.items():
        session.run_row(name, measure_load_row, traffic)
    session.run_row("Native streams, 16 frames per message", _measure_grouped_streams)
    session.run_row("`Client.map`, one process", measure_client_row, "map")
    session.run_row("`AsyncClient.map`, one process", measure_client_row, "async_map")
    session.run_row("`framelane infer`", measure_client_row, "command")
    session.run_row("`framelane infer`, Parquet", measure_client_row, "command_parquet")
    session.run_row("`Client.infer`, 64 threads", measure_client_row, "infer_one_64_threads")
    if session.options.device == "cuda":
        session.run_row("In process, 1080p NV12", _measure_pipeline)
    session.run_row("TLS", _measure_tls)


def run_models_section(session):
    session.start_table("Models", *COLUMNS)
    options = session.options
    session.run_row("ViT-B/16", _measure_model, options.vit, Traffic())
    idle_model = f"other={options.resnet50}"
    session.run_row("DINOv2-small", _measure_model, options.dinov2, Traffic(), idle_model)
    session.run_row("Two models: DINOv2-small and ResNet-50", _measure_two_models)
    session.run_row("DETR", _measure_model, options.detr, Traffic(request_size=2, in_flight=24))
    yolo = str(inputs.write_yolo_model(session.temporary_directory / "yolo"))
    session.run_row("YOLO-style head with NMS", _measure_model, yolo, Traffic(request_size=8))
    session.run_row("Growth: 10 models, all ResNet-50", _measure_ten_models)


def run_small_machines_section(session):
    session.start_table("Small machines", *COLUMNS)
    if session.options.device == "cuda":
        session.run_row("4 cores with the GPU", _measure_four_cores)
    if find_spec("openvino"):
        session.run_row("CPU back end", _measure_cpu_backend)


# The first three share a server. `growth` is first, to measure the memory of a new server.
SECTIONS = {
    "growth": run_growth_section,
    "inputs": run_inputs_section,
    "interfaces": run_interfaces_section,
    "models": run_models_section,
    "small": run_small_machines_section,
}


def _measure_shared_memory(session, on_gpu):
    server, frames = get_default_server(session), session.inputs["nv12"]
    data = b"".join([frame.data for frame in frames] * (_SHARED_FRAME_COUNT // len(frames)))
    size, name = frames[0].data.nbytes, "on-gpu" if on_gpu else "on-host"
    session.inputs[name] = [
        SharedPixels("nv12", *inputs.FULL_HD, [MemoryRange(name, offset, size)], full_range=True)
        for offset in range(0, len(data), size)
    ]
    limits = measure_device_limits(session, server, name if on_gpu else "nv12")
    with Client(server.address) as client:
        if on_gpu:
            handle = ceilings.call_cuda_function(session, "export_ipc_handle", data)
            client.register_cuda_memory(name, handle, len(data))
        else:
            path = Path("/dev/shm", f"framelane-benchmark-{os.getpid()}")
            try:
                path.write_bytes(data)
                client.register_system_memory(name, path.name, len(data))
            finally:
                path.unlink()
        cells = measure_load_row(session, Traffic(name), limits=limits)
        client.unregister_memory(name)
    return cells


def _measure_grouped_streams(session):
    server = get_default_server(session)
    traffic = Traffic(api=GroupedStream(), connections_per_process=4)
    (result,), profile_cells = run_traffic(session, server, traffic)
    limits = measure_device_limits(session, server, "coco")
    return format_cells(result.rate, limits, result.latency, profile_cells, result.errors)


def _measure_mixed_sizes(session):
    server, probe = get_default_server(session), Traffic("thumbnails", 1, 1)
    (baseline,), _ = run_traffic(session, server, probe)
    (mixed, large), profile_cells = run_traffic(session, server, probe, Traffic("12 MP", 1, 64))
    notes = [f"unmixed {baseline.latency} ms", f"large images {large.rate:,.0f}/s"]
    notes += baseline.errors + mixed.errors + large.errors
    return format_cells(mixed.rate, {"unmixed": baseline.rate}, mixed.latency, profile_cells, notes)


def _measure_pipeline(session):
    model, seconds = session.options.resnet50, session.options.seconds
    limits = {"engine": ceilings.measure_engine_rate(session, model, "cuda")}
    rate, incorrect_count, cores = ceilings.call_cuda_function(
        session, "measure_pipeline", model, session.inputs["nv12"], seconds
    )
    session.failed |= bool(incorrect_count)
    notes = [f"**{incorrect_count} WRONG**"] if incorrect_count else []
    return format_cells(rate, limits, "", (f"{cores:.1f}", ""), notes)


def _measure_tls(session):
    import trustme

    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    identity = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    key_path, cert_path = (session.temporary_directory / name for name in ("key.pem", "cert.pem"))
    key_path.write_bytes(identity[0])
    cert_path.write_bytes(identity[1])
    flags = "--tls-key", key_path, "--tls-cert", cert_path, "--public-metrics"
    server, api = get_default_server(session, *flags), Unary(authority.cert_pem.bytes())
    return measure_load_row(session, Traffic(api=api), server, tls_identity=identity)


def _measure_model(session, location, traffic, *idle_models):
    """`idle_models` are loaded too, so that the next row can reuse the server."""
    preload_engine = functools.partial(ceilings.preload_engine, session, location)
    server = session.get_server(f"{MODEL}={location}", *idle_models, during_startup=preload_engine)
    return measure_load_row(session, traffic, server, location)


def _measure_two_models(session):
    locations = {MODEL: session.options.dinov2, "other": session.options.resnet50}
    server = session.get_server(*(f"{name}={location}" for name, location in locations.items()))
    traffics = [Traffic(in_flight=16, model=name) for name in locations]
    results, profile_cells = run_traffic(session, server, *traffics)
    rates = [result.rate for result in results]
    utilisation = sum(
        rate / ceilings.measure_engine_rate(session, location, server.device)
        for rate, location in zip(rates, locations.values(), strict=True)
    )
    limits = measure_device_limits(session, server, "coco")
    limits["engine"] = sum(rates) / utilisation  # The engines run serially, in the same proportion.
    notes = [" and ".join(f"{rate:,.0f}" for rate in rates)]
    notes += [error for result in results for error in result.errors]
    latencies = " and ".join(result.latency for result in results)
    return format_cells(sum(rates), limits, latencies, profile_cells, notes)


def _measure_ten_models(session):
    names = [f"copy{index}" for index in range(10)]
    server = session.get_server(*(f"{name}={session.options.resnet50}" for name in names))
    return measure_load_row(session, Traffic(model=",".join(names)), server, report_memory=True)


def _measure_four_cores(session):
    server = get_default_server(session, cores=session.cores[:4])
    return measure_load_row(session, Traffic(), server)


def _measure_cpu_backend(session):
    model, files = session.options.resnet50, session.inputs["coco"]
    limits = {"OpenVINO with Pillow": ceilings.measure_openvino_with_pillow(session, model, files)}
    server = get_default_server(session, device="cpu")
    return measure_load_row(session, Traffic(request_size=2, in_flight=12), server, limits=limits)
