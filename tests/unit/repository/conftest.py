import pytest

from tests.support.fake_device_pool import prepare_fast_repository


@pytest.fixture
def root(tmp_path, monkeypatch):
    return prepare_fast_repository(tmp_path, monkeypatch)
