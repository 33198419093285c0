import pytest

from tests.compat.repository import write_repository
from tests.compat.tools import get_installed_path
from tests.support.harness import Server


@pytest.fixture(scope="session")
def framelane_server(tmp_path_factory):
    """A server of an unmodified Triton repository, with several front ends."""
    get_installed_path(".")
    repository = write_repository(tmp_path_factory.mktemp("repository"))
    flags = "--frontends", 3, "--http-port", 0, "--allow-shared-memory", "--allow-model-control"
    with Server(repository, *flags) as server:
        yield server
