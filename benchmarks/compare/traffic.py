"""The `traffic` section: sets of real files, against the peer's libraries with no server."""

import json

from benchmarks.compare.rows import COLUMNS, MODEL, Traffic, get_default_server, run_traffic

_PHOTO_SETS = ("photos", "coco")  # ResNet-18 runs only these.
_RESNET18_LOADS = ((16, 32), (32, 32))  # Request size and concurrency.


def run_traffic_section(session):
    options = session.options
    if not options.image_sets:
        return
    rates = json.loads(options.no_server_rates.read_text()) if options.no_server_rates else {}
    session.start_table("Traffic", "Row", "Images/s", "No server", "Ratio", *COLUMNS[4:])
    set_names = []
    for directory in sorted(options.image_sets.iterdir()):
        session.inputs[directory.name] = [path.read_bytes() for path in sorted(directory.iterdir())]
        set_names.append(directory.name)
    for name in set_names:
        rate = rates.get(f"resnet50/{name}")
        session.run_row(f"ResNet-50, {name}, 16 x 32", _measure_set, None, Traffic(name), rate)
    for name in filter(_PHOTO_SETS.__contains__, set_names):
        for size, in_flight in _RESNET18_LOADS:
            traffic, rate = Traffic(name, size, in_flight), rates.get(f"resnet18/{name}")
            row_name = f"ResNet-18, {name}, {size} x {in_flight}"
            session.run_row(row_name, _measure_set, options.resnet18, traffic, rate)


def _measure_set(session, location, traffic, no_server_rate):
    """Without `location`, uses the ResNet-50 server."""
    server = session.get_server(f"{MODEL}={location}") if location else get_default_server(session)
    (result,), profile_cells = run_traffic(session, server, traffic)
    comparison = "not measured", ""
    if no_server_rate:
        comparison = f"{no_server_rate:,.0f}", f"{result.rate / no_server_rate:.2f}"
    notes = "; ".join(result.errors)
    return f"{result.rate:,.0f}", *comparison, result.latency, *profile_cells, notes
