"""Client threads that keep a server under load during a test."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from framelane import Client, FramelaneError


class BackgroundLoad:
    """Threads that repeat one request without retries, and count the outcome of each image.

    `check(result)` returns whether a result counts as "correct" or "incorrect".
    """

    def __init__(self, address, images, model, check=lambda _: True, threads=4, **options):
        self.counts, self.versions, self.latencies = Counter(), set(), []
        self._client = Client(address, retry_seconds=0)
        self._infer = lambda: self._client.infer(images, model, timeout=120, **options)
        self._check, self._thread_count = check, threads
        self._pool, self._stop_event = ThreadPoolExecutor(threads), threading.Event()

    def __enter__(self):
        self._futures = [self._pool.submit(self._send_requests) for _ in range(self._thread_count)]
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        with self._client, self._pool:
            self.counts = sum((future.result() for future in self._futures), Counter())

    def get_latency_ms(self, percentile):
        return 1000 * np.percentile(self.latencies, percentile)

    def _send_requests(self):
        counts = Counter()
        while not self._stop_event.is_set():
            start_time = time.monotonic()
            try:
                results = self._infer()
            except FramelaneError as error:
                counts[str(error)] += 1
                continue
            self.latencies.append(time.monotonic() - start_time)
            for result in results:
                counts[result.error or ("correct" if self._check(result) else "incorrect")] += 1
                self.versions.add(result.version)
        return counts
