"""Named sets, the cache, downloads and the data command."""

import dataclasses
import functools
import gzip
import hashlib
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from minitrain.cli.main import main
from minitrain.data import load
from minitrain.data.images import cache, named_sets
from minitrain.data.text import shakespeare
from minitrain.errors import UsageError
from tests.data.writers import assert_holds, examples, save_idx, save_npz, save_pictures


def home():
    return Path(os.environ["MINITRAIN_DATA"])


def entries():
    return list(cache.cache_folder().glob("*.images"))


def test_the_default_is_the_sample_until_all_of_mnist_is_there(capsys):
    data = load()
    assert (data.source, len(data.train), len(data.test)) == ("mnist-sample", 10_000, 2_000)
    assert "minitrain data fetch mnist" in data.description
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9] and data.test.labels[:3].tolist() == [7, 2, 1]
    paths = save_idx(home() / "MNIST/raw", examples())
    assert load().source == "mnist"
    assert_holds(load(), examples())
    paths[3].unlink()
    assert load().source == "mnist-sample"
    assert capsys.readouterr() == ("", "")


def test_fake_data_is_seeded_and_learnable():
    data = load("fake")
    shutil.rmtree(entries()[0])
    assert load("fake").fingerprint == data.fingerprint and data.train.images.shape[1:] == (28, 28, 1)
    means = np.array([data.train.images[data.train.labels == c].mean(axis=0) for c in range(10)])
    guesses = ((data.test.images[:200, None] - means) ** 2).sum(axis=(2, 3, 4)).argmin(axis=1)
    assert (guesses == data.test.labels[:200]).mean() > 0.95


def test_cifar10_as_an_image_folder():
    arrays = examples(channels=3)
    save_pictures(home() / "cifar10/train", *arrays[:2])
    save_pictures(home() / "cifar10/test", *arrays[2:])
    assert_holds(load("cifar10"), arrays)


def test_arrays_are_plain_views_of_a_mapped_file_and_the_source_is_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = load(save_npz(Path("set.npz"), examples()))
    images = data.train.first(3).images
    assert type(images) is np.ndarray and len(images) == 3 and not images.flags.writeable
    assert isinstance(data.train.images.base, np.memmap)
    assert np.array_equal(np.load(entries()[0] / "train_images.npy"), data.train.images)
    assert data.source == str(tmp_path / "set.npz") and os.listdir() == ["set.npz"]


def test_a_changed_source_is_read_again_even_with_its_old_date(tmp_path):
    before = load(path := save_npz(tmp_path / "set.npz", examples(0)))
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # File clocks are coarse.
        save_npz(path, examples(1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_holds(load(path), examples(1))
    assert_holds(before, examples(0))
    assert len(entries()) == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-99], lambda b: b[:-99] + b"\xff" + b[-98:]])
def test_a_damaged_cache_is_rebuilt(tmp_path, damage):
    load(path := save_npz(tmp_path / "set.npz", examples()))
    for name in ("train_images.npy", "facts.json"):
        file = entries()[0] / name
        file.write_bytes(damage(file.read_bytes()))
        assert_holds(load(path), examples())


def test_an_unwritable_cache(tmp_path, monkeypatch):
    path = save_npz(tmp_path / "set.npz", examples())
    monkeypatch.setenv("MINITRAIN_CACHE", str(path / "cache"))
    assert_holds(load(path), examples())


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    for index in range(5):
        load(save_npz(tmp_path / f"{index}.npz", examples()))
    assert len(entries()) == 3
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    load(tmp_path / "0.npz")
    assert len(entries()) == 1


def test_processes_that_start_together_parse_once_and_import_little():
    load_sample = "import sys; from minitrain.data import load; load(); print('h5py' in sys.modules)"
    command = [sys.executable, "-c", load_sample]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(process.communicate()[0].strip() for process in processes) == ["False", "False", "True"]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server with a stand-in for MNIST under /good, and other files under /bad."""
    paths = save_idx(tmp_path / "good", examples())
    save_idx(tmp_path / "bad", examples(1, counts=(9, 3)))
    requested = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, code, size=None):
            requested.append(self.path)

        def log_error(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    stand_in = dataclasses.replace(
        named_sets.PUBLISHED["mnist"],
        mirrors=(f"{url}/gone/", f"{url}/bad/", f"{url}/good/"),
        md5={path.name: hashlib.md5(gzip.decompress(path.read_bytes())).hexdigest() for path in paths},
    )
    monkeypatch.setitem(named_sets.PUBLISHED, "mnist", stand_in)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MINITRAIN_MIRROR", f"{url}/good")
    yield url, requested
    server.shutdown()
    server.server_close()


def test_a_missing_set_is_downloaded_once_with_progress_on_stderr(mirror, capsys):
    assert load().source == "mnist-sample" and not mirror[1]
    threads = [threading.Thread(target=load, args=("mnist",)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(mirror[1]) == 4
    assert_holds(load(), examples())
    out, err = capsys.readouterr()
    assert not out and "100%" in err


def test_the_next_mirror_follows_an_error_or_a_wrong_checksum(mirror, monkeypatch):
    monkeypatch.delenv("MINITRAIN_MIRROR")
    assert_holds(load("mnist"), examples())
    assert [path.split("/")[1] for path in mirror[1]] == ["gone", "bad", "good"] * 4


def test_a_failed_download_leaves_nothing_and_says_why(mirror, monkeypatch):
    monkeypatch.setenv("MINITRAIN_MIRROR", f"{mirror[0]}/bad")
    with pytest.raises(UsageError, match=r"wrong checksum.*HTTP 404"):
        load("mnist")
    assert {path.name for path in (home() / "MNIST/raw").iterdir()} <= {".mnist.lock"}


def test_only_missing_files_are_fetched_and_they_may_be_packed_anew(mirror, tmp_path):
    save_idx(home() / "MNIST/raw", examples(), str, bytes)[0].unlink()
    with open(tmp_path / "good/train-images-idx3-ubyte.gz", "r+b") as file:
        file.seek(4)
        file.write(b"date")
    assert_holds(load("mnist"), examples())
    assert mirror[1] == ["/good/train-images-idx3-ubyte.gz"]


def test_half_a_download_on_a_case_insensitive_disk(mirror):
    for path in save_idx(home() / "MNIST/raw", examples())[2:]:
        path.unlink()
    if not (home() / "mnist").exists():
        (home() / "mnist").symlink_to("MNIST")
    assert load().source == "mnist-sample"
    assert_holds(load("mnist"), examples())


def test_an_unwritable_data_folder(mirror, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MINITRAIN_DATA", str(tmp_path / "file/data"))
    assert_holds(load("mnist"), examples())
    assert load().source == "mnist"


def test_the_command(mirror, capsys):
    assert main(["data", "fetch", "mnist"]) == main(["data", "list"]) == 0
    assert main(["data", "show", str(home())]) == 0
    out = capsys.readouterr().out
    assert load().fingerprint in out and "12 training and 6 test" in out and "data fetch cifar10" in out
    assert main(["data", "show", "no-such-thing"]) == main(["data", "fetch", "imagenet"]) == 2


def test_the_command_knows_the_texts(mirror, tmp_path, monkeypatch, capsys):
    (tmp_path / "good" / shakespeare.FILE).write_bytes(text := b"To be, or not to be")
    monkeypatch.setattr(shakespeare, "SHA256", hashlib.sha256(text).hexdigest())
    assert main(["data", "list"]) == 0
    assert "data fetch shakespeare" in capsys.readouterr().out and not mirror[1]
    for command in (["fetch", "shakespeare"], ["show", "shakespeare"], ["list"]):
        assert main(["data", *command]) == 0
        assert str(home() / shakespeare.FILE) in capsys.readouterr().out
    assert len(mirror[1]) == 1
    assert main(["data", "show", "opticks"]) == 0
