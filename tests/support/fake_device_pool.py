"""A device pool that loads models without running them, driven by a real `ModelRepository`."""

import asyncio

import onnx

from framelane_server.common.config import Config
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_model_argument
from framelane_server.repository import repository, versions
from framelane_server.repository.repository import ModelRepository
from tests.support.model_directories import create_arithmetic_graph, write_tensor_model
from tests.unit.processes.test_device import wait_until_async

STABILITY_SECONDS = 0.1


def prepare_fast_repository(tmp_path, monkeypatch):
    """Returns a repository path whose files count as stable after `STABILITY_SECONDS`."""
    for module in (repository, versions):
        monkeypatch.setattr(module, "FILE_STABILITY_SECONDS", STABILITY_SECONDS)
    return tmp_path / "my models"


def write_marked_model(directory, mark, extra_toml=""):
    """Writes a model whose weights are all `mark`."""
    return write_tensor_model(directory, create_arithmetic_graph(offset=mark), extra_toml)


def write_network(path, mark, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(create_arithmetic_graph(offset=mark), path, **options)


def truncate_file(path):
    """Removes the second half of a file, and returns the original content."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    return content


class FakeDevicePool:
    """`served` and each item of `history` map "name/version" to the mark that was loaded."""

    def __init__(self, *arguments, poll_seconds=0.02):
        models = tuple(parse_model_argument(str(argument)) for argument in arguments)
        self.repository = ModelRepository(Config(poll_seconds=poll_seconds), models, self)
        self.marks, self.attempts, self.history = {}, [], []
        self._published = set()
        self.on_model_read = None

    async def __aenter__(self):
        try:
            await self.repository.start()
        except BaseException:
            self.repository.close()
            raise
        return self

    async def __aexit__(self, exception_type, *_):
        if not exception_type:
            await wait_until_async(lambda: self.marks.keys() == self._published)
        self.repository.close()

    async def load_model(self, source):
        self.attempts.append(f"{source.name}/{source.version}")
        model = load_model(source)
        (weights,) = model.network.graph.initializer
        self.marks[source.key] = onnx.numpy_helper.to_array(weights)[0]
        if self.on_model_read:
            await self.on_model_read(source)
        return model.info

    async def publish_models(self, models, reloading):
        self.reloading = reloading
        self._published = {model.key for model in models}
        self.history.append({f"{m.name}/{m.version}": self.marks[m.key] for m in models})
        assert len(self.served) == len(models)

    async def publish_status(self, status):
        self.status = status

    def retain_metrics(self, active):
        self.active_models = active

    async def unload_model(self, key):
        assert key not in self._published
        self.marks.pop(key, None)

    @property
    def served(self):
        return self.history[-1]

    @property
    def index(self):
        return {
            f"{entry.name}/{entry.version}": (entry.state, entry.reason)
            for entry in self.repository.list_model_states()
        }

    async def wait_until_serving(self, served):
        await wait_until_async(lambda: self.served == served)

    async def wait_for_reason(self, key, text):
        await wait_until_async(lambda: text in self.index.get(key, ("", ""))[1])

    async def assert_unchanged(self):
        before = len(self.history), len(self.attempts)
        await asyncio.sleep(4 * STABILITY_SECONDS)
        assert (len(self.history), len(self.attempts)) == before
