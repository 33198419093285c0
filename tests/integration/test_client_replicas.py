"""Real servers on several loopback addresses, behind one DNS name, as in a headless Service."""

import contextlib
import itertools
import socket
import socketserver
import struct
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from framelane import Client
from tests.support.clients import CLIENT_CLASSES, SAMPLE_IMAGES, create_image_identifier
from tests.support.harness import Server, wait_until

TYPE_A = b"\0\1"


class DnsServer(socketserver.UDPServer):
    """A DNS server that responds to every A query with `hosts`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.hosts = []

    def finish_request(self, request, client_address):
        query, connection = request
        question = query[12 : query.index(0, 12) + 5]
        hosts = list(self.hosts) if question[-4:-2] == TYPE_A else []
        header = query[:2] + struct.pack(">5H", 0x8580, 1, len(hosts), 0, 0)
        record = struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4)
        answers = b"".join(record + socket.inet_aton(host) for host in hosts)
        connection.sendto(header + question + answers, client_address)


class Service:
    def __init__(self, model, stack):
        self._model, self._stack = model, stack
        self._dns_server = stack.enter_context(DnsServer())
        threading.Thread(target=self._dns_server.serve_forever, args=(0.05,)).start()
        stack.callback(self._dns_server.shutdown)
        stack.callback(lambda: [self.stop_replica(host) for host in list(self.replicas)])
        self.replicas, self.port = {}, 0

    @property
    def address(self):
        return f"dns://127.0.0.1:{self._dns_server.server_address[1]}/framelane.test:{self.port}"

    def start_replica(self, host, *arguments):
        replica = Server(self._model, "--host", host, "--port", self.port, *arguments)
        self.replicas[host] = replica.__enter__()
        self.port = replica.address.rpartition(":")[2]
        self._dns_server.hosts.append(host)
        return replica

    def stop_replica(self, host):
        """DNS still lists `host` while the replica stops, as it can in Kubernetes."""
        replica = self.replicas.pop(host)
        replica.__exit__()
        self._dns_server.hosts.remove(host)
        return replica.process.returncode


@pytest.fixture
def service(tiny):
    with contextlib.ExitStack() as stack:
        yield Service(tiny, stack)


@contextlib.contextmanager
def generate_load(address, identify_images):
    """Run every method of both clients, and check every result. Yield `wait_for_progress`."""
    counts, stopping = Counter(), threading.Event()

    def run_worker(client_class, method):
        sent_indices = []

        def generate_images():
            for index in itertools.cycle(range(7)):
                if stopping.wait(0.02):
                    return
                sent_indices.append(index)
                yield SAMPLE_IMAGES[index]

        result_indices = []
        with client_class(address) as client:
            if method == "infer":
                results = (client.infer([image], logits=True)[0] for image in generate_images())
            else:
                results = getattr(client, method)(generate_images(), logits=True)
            for result in results:
                result_indices.append(result.error or identify_images([result])[0])
                counts[client_class, method] += 1
        assert result_indices == sent_indices

    def wait_for_progress():
        before = counts.copy()
        wait_until(
            lambda: all(w.done() or counts[key] > before[key] + 16 for key, w in workers.items())
        )

    with ThreadPoolExecutor(6) as executor:
        keys = itertools.product(CLIENT_CLASSES, ["infer", "map", "stream"])
        workers = {key: executor.submit(run_worker, *key) for key in keys}
        try:
            wait_for_progress()
            yield wait_for_progress
            wait_for_progress()
        finally:
            stopping.set()
    for worker in workers.values():
        worker.result()


def get_served_count(replica):
    return replica.get_metric("framelane_frames_total", status="OK")


def test_three_replicas_restarted_one_by_one_lose_no_request(service, server):
    # The first replica restarts at the same address, and the others at new ones.
    new_host_by_old_host = {
        "127.0.0.2": "127.0.0.2",
        "127.0.0.3": "127.0.0.5",
        "127.0.0.4": "127.0.0.6",
    }
    arguments = "--max-connection-seconds", 2
    for host, frontends in zip(new_host_by_old_host, (0, 1, 0), strict=True):
        service.start_replica(host, "--frontends", frontends, *arguments)
    with generate_load(service.address, create_image_identifier(server.address)):
        for old, new in new_host_by_old_host.items():
            wait_until(lambda: all(map(get_served_count, service.replicas.values())))
            assert service.stop_replica(old) == 0
            service.start_replica(new, *arguments)
        wait_until(lambda: all(map(get_served_count, service.replicas.values())))


def test_a_single_server_that_is_killed_and_restarted_loses_no_request(service, server):
    first = service.start_replica("127.0.0.2")
    with generate_load(first.address, create_image_identifier(server.address)):
        first.process.kill()
        service.stop_replica("127.0.0.2")
        service.start_replica("127.0.0.2")


def test_an_added_replica_gets_traffic_after_connections_expire(service):
    service.start_replica("127.0.0.2", "--max-connection-seconds", 1)
    with Client(service.address) as client:
        client.infer([SAMPLE_IMAGES[0]] * 64)
        added = service.start_replica("127.0.0.3")
        wait_until(lambda: client.infer([SAMPLE_IMAGES[0]] * 64) and get_served_count(added) > 64)
