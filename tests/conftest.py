"""Every test gets its own working folder and empty data folders, whatever the developer's machine holds."""

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_data_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINITRAIN_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("MINITRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MINITRAIN_MIRROR", "http://127.0.0.1:9/")  # A stray download stays on this machine.
        patch.delenv("PYTHONUNBUFFERED", raising=False)  # It would hide output that is never flushed.
        yield


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
