"""torchvision as the reference for our transforms, and as a source of data."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from minitrain.data import Preprocess, collate, load
from minitrain.errors import UsageError
from minitrain.randomness import uniform_per_example
from tests.data.writers import assert_holds, examples, save_idx, save_pictures

pytestmark = pytest.mark.live


@pytest.fixture
def torchvision(monkeypatch):
    module = pytest.importorskip("torchvision")
    for name in ("MNIST", "SVHN"):
        monkeypatch.setattr(getattr(module.datasets, name), "download", lambda _: pytest.fail("downloads"))
    return module


def test_transforms(torchvision):
    functional = torchvision.transforms.functional
    images, indices = (
        np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8),
        np.arange(40),
    )
    ours = Preprocess(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), pad=4, flip=True)
    expected = []
    for image, (top, left, flip) in zip(
        images, uniform_per_example(indices, 3, 1, "augment", 2), strict=True
    ):
        crop = functional.crop(functional.pad(Image.fromarray(image), 4), int(9 * top), int(9 * left), 32, 32)
        tensor = functional.to_tensor(functional.hflip(crop) if flip < 0.5 else crop)
        expected.append((functional.normalize(tensor, ours.mean, ours.std), 0))
    actual = ours(images, np.float32, training=True, seed=1, step=2, indices=indices)
    np.testing.assert_array_equal(actual, collate(expected)[0], strict=True)


def test_a_class_with_a_train_flag(torchvision):
    save_idx(Path(os.environ["MINITRAIN_DATA"], "MNIST/raw"), arrays := examples(classes=3), str, bytes)
    assert_holds(data := load("torchvision:MNIST"), arrays)
    assert data.fingerprint == load("mnist").fingerprint
    with pytest.raises(UsageError, match="no such class"):
        load("torchvision:Nothing")


def test_a_class_with_a_split_argument(torchvision, monkeypatch):
    scipy_io = pytest.importorskip("scipy.io")
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda _: True)
    arrays = examples(side=32, channels=3)
    for split, x, y in (("train", *arrays[:2]), ("test", *arrays[2:])):
        content = {"X": x.transpose(1, 2, 3, 0), "y": np.where(y == 0, 10, y)[:, None]}
        scipy_io.savemat(Path(os.environ["MINITRAIN_DATA"], f"{split}_32x32.mat"), content)
    assert_holds(load("torchvision:SVHN"), arrays)


def test_image_folders_are_read_in_its_order(torchvision, tmp_path):
    x_train, y_train, x_test, y_test = examples(channels=3)
    names = np.array(["dog", "Cat", "ant"])
    save_pictures(tmp_path / "train", x_train, names[y_train], ".jpg")
    save_pictures(tmp_path / "test", x_test, names[y_test], ".jpg")
    theirs = [
        collate(list(torchvision.datasets.ImageFolder(tmp_path / split))) for split in ("train", "test")
    ]
    assert_holds(load(tmp_path), [*theirs[0], *theirs[1]])
