import pytest


@pytest.fixture(autouse=True)
def private_data_folders(tmp_path_factory, monkeypatch):
    """No test here sees the user's data or cache, or can download from a real host."""
    monkeypatch.setenv("MINITRAIN_DATA", str(tmp_path_factory.mktemp("data")))
    monkeypatch.setenv("MINITRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("MINITRAIN_MIRROR", "no-such-scheme://mirror")
