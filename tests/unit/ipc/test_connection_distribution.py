"""Each accepted connection goes to the front end that has the fewest."""

import asyncio
import contextlib
import socket

import pytest

from framelane_server.ipc import connections


class Frontend:
    def __init__(self, distributor):
        self.sockets = []
        self.receiver = connections.ConnectionReceiver(
            distributor.add_frontend(), lambda fd: self.sockets.append(socket.socket(fileno=fd))
        )

    def close_connections(self):
        while self.sockets:
            self.sockets.pop().close()


class Cluster(contextlib.AsyncExitStack):
    async def __aenter__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.distributor = connections.ConnectionDistributor(self.listener)
        self.frontends = []
        self.accept_task = asyncio.create_task(self.distributor.accept_connections())
        self.push_async_callback(asyncio.wait, [self.accept_task])
        self.callback(self.accept_task.cancel)
        self.callback(self.distributor.close)
        return self

    def add_frontend(self):
        self.frontends.append(frontend := Frontend(self.distributor))
        self.callback(frontend.close_connections)
        self.callback(frontend.receiver.close)
        return frontend

    def connect(self, count):
        for _ in range(count):
            self.enter_context(socket.create_connection(self.listener.getsockname()))

    async def wait_for_counts(self, total):
        await wait_until(lambda: sum(len(each.sockets) for each in self.frontends) == total)
        return [len(each.sockets) for each in self.frontends]


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(connections, "_CHECK_INTERVAL_SECONDS", 0.002)
    monkeypatch.setattr(connections, "_MAX_CHECKS_PER_INTERVAL", 2)


def test_new_connections_replace_closed_ones():
    async def run_test():
        async with Cluster() as cluster:
            first, *_ = (cluster.add_frontend() for _ in range(3))
            cluster.connect(15)
            assert await cluster.wait_for_counts(15) == [5, 5, 5]
            assert first.sockets[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            first.close_connections()
            await wait_until(lambda: 0 in cluster.distributor._open_counts.values())
            cluster.connect(5)
            assert await cluster.wait_for_counts(15) == [5, 5, 5]

    asyncio.run(run_test())


def test_connections_wait_for_a_front_end_and_avoid_one_that_has_exited():
    async def run_test():
        async with Cluster() as cluster:
            cluster.add_frontend().receiver.close()
            cluster.connect(4)
            await wait_until(lambda: not cluster.distributor._open_counts)
            cluster.add_frontend()
            assert await cluster.wait_for_counts(4) == [0, 4]

    asyncio.run(run_test())
