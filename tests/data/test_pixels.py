"""Pixels that are not plain bytes keep their information: transparency, 16 bits and negative values."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from minitrain.cli import train
from minitrain.cli.main import main
from minitrain.comm import Communicator
from minitrain.data import load, load_inputs
from minitrain.recipes.catalogue import RECIPES, recipe_settings
from tests.data.writers import assert_holds, assert_refused, examples, save_npz, save_pictures


def save_set(folder, arrays, stored):
    save_pictures(folder / "train", stored(arrays[0]), arrays[1])
    save_pictures(folder / "test", stored(arrays[2]), arrays[3])
    return folder


@pytest.mark.parametrize("ink", [(0, 0, 0), (255, 255, 255), (200, 0, 0), (0,)])
def test_strokes_in_the_transparency(tmp_path, ink):
    def stored(x):
        return np.concatenate([np.full((*x.shape[:3], len(ink)), ink, np.uint8), x], axis=3)

    assert_holds(load(save_set(tmp_path, examples(), stored)), examples())


def test_transparency_over_a_picture_is_ignored(tmp_path):
    arrays = examples(channels=3)
    assert_holds(load(save_set(tmp_path, arrays, lambda x: np.concatenate([x, x[..., :1]], axis=3))), arrays)


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_fewer_bits_in_16_keep_every_level(tmp_path, bits):
    def stored(x):
        return x.astype(np.uint16) * 2 ** (bits - 8) + np.arange(6, dtype=np.uint16)[:, None] % 4

    data = load(save_set(tmp_path, examples(), stored))
    assert data.bits == bits
    assert np.array_equal(np.rint(data.train.images / 255 * (2**bits - 1)), stored(examples()[0]))


@pytest.mark.parametrize("factor", [1, 257])
def test_bytes_in_16_bits_beside_a_file_of_8(tmp_path, factor):
    save_set(tmp_path, arrays := examples(), lambda x: x * np.uint16(factor))
    save_pictures(tmp_path / "train", arrays[0][:1], arrays[1][:1])
    assert_holds(load(tmp_path), arrays)


def test_a_dark_image_is_predicted_on_the_runs_scale(tmp_path, capsys):
    arrays, dark = examples(), tmp_path / "set/test/0/000.png"
    arrays[2][0] //= 8
    save_set(tmp_path / "set", arrays, lambda x: x * np.uint16(16))
    assert np.array_equal(load_inputs(dark, bits=12).images[0], load(tmp_path / "set").test.images[0])
    assert train.main("ddp", ["--data", str(tmp_path / "set"), "--out", str(tmp_path / "run")]) == 0
    assert main(["predict", str(tmp_path / "run"), "--data", str(dark)]) == 0
    assert "12-bit" in capsys.readouterr().err.splitlines()[-2]


def test_an_almost_black_image_is_not_taken_for_pixels_from_0_to_1(tmp_path):
    Image.fromarray(np.full((6, 6), 16, np.uint16)).save(tmp_path / "dark.png")
    assert load_inputs(tmp_path / "dark.png", bits=12).images.max() == pytest.approx(16 * 255 / 4095)


def test_colour_that_pillow_would_crush_is_refused(tmp_path):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    def save(factor):
        header = chunk(b"IHDR", struct.pack(">2I5B", 6, 6, 16, 2, 0, 0, 0))
        rows = b"".join(b"\0" + (row * np.uint16(factor)).astype(">u2").tobytes() for row in image)
        path.write_bytes(
            b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
        )

    arrays = examples(channels=3)
    image, path = arrays[0][0], save_set(tmp_path, arrays, np.asarray) / "train/0/000.png"
    save(257)
    assert_holds(load(tmp_path), arrays)
    save(16)
    assert_refused(tmp_path, "12-bit colour", "docs/data.md")
    path.unlink()
    path.with_suffix(".ppm").write_bytes(b"P6 6 6 65535\n" + (image * np.uint16(4)).astype(">u2").tobytes())
    assert_refused(tmp_path, "-bit colour", "docs/data.md")


@pytest.mark.parametrize("standardise", [lambda x: x / 127.5 - 1, lambda x: (x - 90.0) / 40])
@pytest.mark.parametrize("recipe", ["mlp", "flax-cnn", "xla-convnet"])
def test_standardised_pixels_reach_the_model_as_they_were_saved(tmp_path, standardise, recipe):
    arrays = [standardise(a) if a.ndim == 4 else a for a in examples(side=28)]
    settings = recipe_settings(recipe, data=str(save_npz(tmp_path / "set.npz", arrays)))
    task = RECIPES[recipe].task(settings, Communicator())
    for preprocess in (
        task.preprocess,
        RECIPES[recipe].task_of_run({"recipe": recipe} | task.about).preprocess,
    ):
        x = preprocess(task.train.images, np.float32, training=False, seed=0, step=0, indices=np.arange(12))
        np.testing.assert_allclose(x, arrays[0], atol=1e-6)


def test_scales_that_differ_between_splits(tmp_path):
    x_train, y_train, x_test, y_test = examples()
    save_npz(tmp_path / "set.npz", [x_train / 127.5 - 1, y_train, x_test / 255, y_test])
    assert_refused(tmp_path, "standardised", "from 0 to 1")


def test_a_pnm_file_is_an_image(tmp_path):
    Image.fromarray((image := examples()[0][0])[..., 0]).save(tmp_path / "a.pnm")
    assert np.array_equal(load_inputs(tmp_path).images, [image])
