"""The default model's accuracy on real files, with Transformers as the reference."""

import contextlib
import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest

from framelane import Client, FramelaneError
from tests.support.background_load import BackgroundLoad
from tests.support.harness import Server
from tests.support.reference import create_test_image, decode_image, encode_image

pillow_heif.register_heif_opener()


@pytest.fixture(scope="module")
def client(resnet50, device):
    with (
        Server(resnet50, device=device) as server,
        Client(server.address, connections=16) as client,
    ):
        assert "served unverified" not in server.log
        yield client


@pytest.fixture(scope="module")
def photos(data):
    """Maps each photo's path to its top class according to Transformers."""
    with (data / "photos" / "expected.tsv").open() as file:
        return {
            data / "photos" / row["file"]: int(row["top5_classes"].split(",")[0])
            for row in csv.DictReader(file, delimiter="\t")
        }


def measure_agreement(client, photos):
    actual = [result.classes[0].index for result in client.infer(photos)]
    agreement = np.mean(np.array(actual) == list(photos.values()))
    print(f"top-1 agrees on {agreement:.1%} of {len(photos)} photos")
    return agreement


def test_top_1_agrees_with_transformers(client, photos, device):
    assert measure_agreement(client, photos) >= (0.99 if device == "cpu" else 0.985)


@pytest.mark.gpu
def test_top_1_agrees_in_one_process(resnet50, photos):
    arguments = "--frontends", 0
    with Server(resnet50, *arguments, device="cuda") as server, Client(server.address) as client:
        assert measure_agreement(client, photos) >= 0.985
        assert server.get_metric("framelane_decoded_frames_total", decoder="gpu") == len(photos)


@pytest.mark.gpu
def test_results_are_correct_during_background_warmup(resnet50, photos):
    path, top_class = next(iter(photos.items()))
    observed_logits = []

    def is_correct(result):
        observed_logits.append(result.logits)
        return result.classes[0].index == top_class

    with Server(resnet50, "--lanes", 8, device="cuda") as server, contextlib.ExitStack() as stack:
        loads = [
            stack.enter_context(
                BackgroundLoad(server.address, [path] * n, None, is_correct, logits=True)
            )
            for n in (1, 3, 20)
        ]
        assert "every batch size" not in server.log
        server.wait_for_log("every batch size")
    assert all(set(load.counts) == {"correct"} for load in loads)
    assert np.ptp(observed_logits, axis=0).max() < 0.2


@pytest.mark.gpu
def test_concurrent_single_image_batches_return_identical_logits(resnet50):
    import cupy as cp

    from framelane_server.pipeline import Pipeline

    frame = cp.asarray(create_test_image(320, 240))
    with Pipeline(resnet50, lanes=5) as pipeline:
        runners = [lane.runner for lane in pipeline._lanes]
        expected, *_ = [pipeline.submit([frame], logits=True).on_host().logits for _ in runners]
        # `submit` is too slow to keep five lanes running concurrently.
        outputs = [r.runner.get_outputs(r.runner.profile_contexts[0])["logits"] for r in runners]
        actual = cp.empty((len(runners), 3000, expected.size), expected.dtype)
        for iteration in range(actual.shape[1]):
            for runner, output, rows in zip(runners, outputs, actual, strict=True):
                runner.run_engine(1)
                rows[iteration].data.copy_from_async(output.data, output.nbytes, runner.stream)
        cp.cuda.Device().synchronize()
    assert (actual.get() == expected).all()


@pytest.mark.filterwarnings("ignore:::PIL")
def test_each_format_matches_an_uncompressed_png(client, data):
    paths = [p for p in sorted((data / "formats").iterdir()) if p.suffix not in (".md", ".tsv")]
    correlations = {}
    for path in paths:
        if path.name == "jpeg_12bit.jpg":
            assert "12-bit" in client.infer([path])[0].error
            continue
        png = encode_image(decode_image(path.read_bytes()), "PNG", compress_level=0)
        actual, expected = client.infer([path, png], logits=True)
        assert actual.error is None, path.name
        correlations[path.name] = np.corrcoef(actual.logits, expected.logits)[0, 1]
    lowest = sorted(correlations.items(), key=lambda item: item[1])[:5]
    print(f"the minimum of {len(correlations)} correlations: {lowest}")
    assert lowest[0][1] >= 0.98, lowest


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_every_result_under_mixed_load_matches_its_image(client, photos):
    files = [path.read_bytes() for path in photos]
    images = [
        *files[:150],
        *(encode_image(decode_image(file), progressive=True) for file in files[150:165]),
        *(encode_image(decode_image(file), "PNG") for file in files[165:180]),
        *map(decode_image, files[180:]),
    ]
    idle_logits = np.array([client.infer([image], logits=True)[0].logits for image in images])
    images += b"", files[0][:5000]

    def send_requests(seed):
        rng, checked_count = np.random.default_rng(seed), 0
        while checked_count < 1000:
            indices = rng.integers(len(images), size=rng.choice([1, 1, 3, 16, 40, 150]))
            timeout = 0.004 if rng.random() < 0.1 else None  # Some calls expire mid-batch.
            try:
                results = client.infer([images[i] for i in indices], logits=True, timeout=timeout)
            except FramelaneError:
                assert timeout
                continue
            for index, result in zip(indices, results, strict=True):
                if index >= len(idle_logits):
                    assert result.error
                    continue
                distances = np.linalg.norm(idle_logits - result.logits, axis=1)
                assert distances[index] < 0.2 * np.delete(distances, index).min()
                checked_count += 1
        return checked_count

    with ThreadPoolExecutor(20) as pool:
        checked_count = sum(pool.map(send_requests, range(20)))
    print(f"{checked_count} results verified")
    assert checked_count >= 20_000
