"""`hf:NAME`, through the real huggingface_hub and a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.huggingface import tiny
from tests.jobs import run_program

PROGRAM = """
import sys
from minitrain import Communicator
from minitrain.errors import UsageError
from minitrain.interop.huggingface.hub import revision_of
from minitrain.interop.huggingface.reading import read_published
Communicator().barrier()
for source in sys.argv[1:]:
    try:
        weights = read_published(source).weights()
        print(f"{source} has {len(weights)} tensors at {revision_of(source)}")
    except UsageError as error:
        print(error)
"""
COMMITS = {"main": "1" * 40, "old": "2" * 40}
ANSWERS = {
    "hf:tests/nothing": "no model hf:tests/nothing",
    "hf:a b": "no model hf:a b",
    "hf:tests/pickled": "pickled has no model.safetensors",
    "hf:tests/gated": "accept its terms",
    "hf:tests/gpt2@old": f"has 16 tensors at {COMMITS['old']}",
    "hf:tests/gpt2@new": "no branch, tag or commit 'new'",
}


class Hub(BaseHTTPRequestHandler):
    """Serves the folder MODEL as tests/MODEL, and MODEL-old as its revision "old"."""

    def do_HEAD(self):
        is_listing = self.path.startswith("/api/")
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        model, action, revision, name = [*parts[2:], "", "", ""][:4]
        commit = COMMITS.get(revision or "main", revision)
        folder = Path(model + "-old" * (commit == COMMITS["old"]))
        if not Path(model).is_dir():
            return self.answer(404, error="RepoNotFound")
        if commit not in COMMITS.values():
            return self.answer(404, error="RevisionNotFound")
        if is_listing:
            files = [
                {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"}
                for p in folder.iterdir()
            ]
            about = {"id": model, "sha": commit, "siblings": [{"rfilename": file["path"]} for file in files]}
            return self.answer(200, json.dumps(files if action == "tree" else about).encode())
        if model == "gated":
            return self.answer(403, error="GatedRepo")
        if not (folder / name).exists():
            return self.answer(404, error="EntryNotFound")
        return self.answer(200, (folder / name).read_bytes(), commit)

    def answer(self, status, content=b"", commit="", error=""):
        self.send_response(status)
        headers = {
            "X-Error-Code": error,
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha256(content).hexdigest(),
        }
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        if "/resolve/" in self.path:
            self.server.downloads.append(Path(self.path).name)
            time.sleep(0.2)  # Long enough for every rank to want the file.
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_ranks_download_a_file_once_and_then_need_no_network(tmp_path):
    tiny.write()
    tiny.write("gated")
    tiny.write("gpt2-old", {name: t for name, t in tiny.tensors().items() if "h.1." not in name}, n_layer=1)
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
            others = run_program(1, PROGRAM, *ANSWERS, env=env)
        finally:
            hub.shutdown()
    assert together.stdout.count("has 28 tensors") == 3, together.stderr
    assert sorted(downloads) == ["config.json", "model.safetensors", "tokenizer.json"]
    for line, answer in zip(others.stdout.splitlines(), ANSWERS.values(), strict=True):
        assert answer in line

    env["HF_HUB_OFFLINE"] = "1"  # Or it would try the closed port again and again, for half a minute.
    offline = run_program(1, PROGRAM, "hf:tests/gpt2", "hf:tests/other", env=env).stdout
    assert "hf:tests/gpt2 has 28 tensors" in offline
    assert "could not download hf:tests/other" in offline
