"""`hf:NAME`, through the real huggingface_hub and a stand-in for the Hub on loopback."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.gpt2 import tiny
from tests.jobs import run_program

PROGRAM = """
import sys
from minitrain import Communicator
from minitrain.errors import UsageError
from minitrain.interop.huggingface.gpt2 import gpt2_weights
Communicator().barrier()
for source in sys.argv[1:]:
    try:
        print(f"{source} has {len(gpt2_weights(source))} tensors")
    except UsageError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, model, _, _, name = self.path.split("/")
        path = Path(model, name)
        content = path.read_bytes() if path.exists() else b""
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound" if path.parent.exists() else "RepoNotFound")
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        if "/resolve/" not in self.path:
            return self.send_error(404)
        self.server.downloads.append(Path(self.path).name)
        time.sleep(0.2)  # Long enough for every rank to want the file.
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_ranks_download_a_file_once_and_then_need_no_network(tmp_path):
    tiny.write()
    Path(tiny.write("pickled"), "model.safetensors").unlink()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.downloads = []
        threading.Thread(target=hub.serve_forever).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        try:
            together = run_program(3, PROGRAM, "hf:tests/gpt2", env=env)
            downloads = list(hub.downloads)
            refused = run_program(1, PROGRAM, "hf:tests/nothing", "hf:a b", "hf:tests/pickled", env=env)
        finally:
            hub.shutdown()
    assert together.stdout.count("has 28 tensors") == 3, together.stderr
    assert downloads == ["config.json", "model.safetensors"]
    for message in ("no model hf:tests/nothing", "no model hf:a b", "pickled has no model.safetensors"):
        assert message in refused.stdout

    env["HF_HUB_OFFLINE"] = "1"  # Or it would try the closed port again and again, for half a minute.
    offline = run_program(1, PROGRAM, "hf:tests/gpt2", "hf:tests/other", env=env).stdout
    assert "hf:tests/gpt2 has 28 tensors" in offline
    assert "could not download config.json of hf:tests/other" in offline
