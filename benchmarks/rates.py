"""Measurements that the benchmarks of ensembles and of tiling share."""

import contextlib
import re
import time

from benchmarks.load import PROCESS_CONTEXT
from tests.support.harness import Server

_WARMUP_SECONDS = 0.7
_CEILING_SECONDS = 0.5


def measure_steady_rate(name, server, load, seconds, check_results=lambda: None):
    """Run `load`, print a summary, and return its images per second. Every result must be OK.

    `check_results` runs under the load, after the measurement.
    """

    def read_counters():
        cpu_seconds = [sum(child.cpu_times()[:2]) for child in server.get_children()]
        return time.monotonic(), cpu_seconds

    with load:
        time.sleep(_WARMUP_SECONDS)
        start, initial = read_counters()
        time.sleep(seconds)
        end, final = read_counters()
        check_results()
    rate = load.statistics.compute_steady_rate(start, end)
    usage = " ".join(f"{(b - a) / (end - start):.0%}" for a, b in zip(initial, final, strict=True))
    print(
        f"{name}: {rate:.1f} images/s. CPU of the device, then each front end: {usage}", flush=True
    )
    print(format_batch_sizes(server))
    assert set(load.statistics.outcomes) == {"OK"}, load.statistics.format_outcomes()
    return rate


@contextlib.contextmanager
def start_server(arguments, device, models, create_files):
    """Yield a server, the files, and the rates of each of `models`' engines and of the decoder.

    The three are prepared in parallel. The rates are empty on the CPU.
    """
    with PROCESS_CONTEXT.Pool(1) as pool:
        preload = pool.map_async(_preload_engine, models if device != "cpu" else ())
        server = Server(*arguments, device=device)
        with contextlib.ExitStack() as stack:
            stack.push(server)
            files, rates = create_files(), ()
            server.wait_for_log("Ready")
            if device != "cpu":
                server.wait_for_warmup()
                preload.get()
                rates = pool.apply(_measure_rates, (models, files))
                print(*re.findall(r"\S+ runs in \w+", server.log), sep=", ")
            pool.terminate()
            yield server, files, rates


def _preload_engine(model):
    import framelane_server.cuda  # noqa: F401 (it sets environment variables that CUDA reads)
    from benchmarks.compare.cuda import preload_pipeline

    preload_pipeline(model)


def _measure_rates(models, files):
    from benchmarks.compare.cuda import measure_decoder_rate, measure_engine_rate

    rates = [measure_engine_rate(model, _CEILING_SECONDS) for model in models]
    return *rates, measure_decoder_rate(files, _CEILING_SECONDS)


def format_batch_sizes(server):
    """Return each model's mean batch size so far."""
    text = server.get_http("/metrics")[1]
    sums, counts = (
        dict(re.findall(rf'framelane_batch_size_{kind}{{model="(.+)"}} (\S+)', text))
        for kind in ("sum", "count")
    )
    means = (f"{name} {float(sums[name]) / (float(counts[name]) or 1):.1f}" for name in sums)
    return f"Mean batch sizes: {', '.join(means)}"
