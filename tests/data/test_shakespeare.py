"""Downloading Tiny Shakespeare."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from minitrain.data.text import shakespeare
from minitrain.errors import UsageError
from tests.data.texts import TEXT, load


@pytest.fixture
def mirror(monkeypatch):
    """A server on this machine, with a stand-in for Tiny Shakespeare."""
    Path("mirror").mkdir()
    monkeypatch.setattr(shakespeare, "SHA256", hashlib.sha256(TEXT.encode()).hexdigest())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="mirror")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MINITRAIN_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("MINITRAIN_DATA", "home")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield Path("mirror")
        server.shutdown()


@pytest.mark.parametrize("name", ["input.txt", "tinyshakespeare.txt"])
def test_shakespeare_is_downloaded_once(mirror, name):
    (mirror / name).write_bytes(TEXT.encode())
    first = load("shakespeare")
    (mirror / name).unlink()
    assert (load("shakespeare").fingerprint, first.source) == (first.fingerprint, "shakespeare")
    assert [path.name for path in Path("home").iterdir() if path.suffix != ".lock"] == ["tinyshakespeare.txt"]


def test_a_wrong_shakespeare_is_neither_kept_nor_replaced(mirror):
    (mirror / "input.txt").write_text("Please sign in")
    with pytest.raises(UsageError, match=r"HTTP 404.*wrong checksum.*--data opticks"):
        load("shakespeare")
    assert {path.suffix for path in Path("home").iterdir()} <= {".lock"}
    Path("home/tinyshakespeare.txt").write_text("my own edition")
    with pytest.raises(UsageError, match="its checksum differs"):
        load("shakespeare")
    assert Path("home/tinyshakespeare.txt").read_text() == "my own edition"
