"""Normalisation, augmentation, collation and spreadsheet cells."""

import numpy as np
import pytest
from PIL import Image

from minitrain.data import Preprocess, collate
from minitrain.errors import UsageError
from minitrain.spreadsheet import as_text

IMAGES = np.random.default_rng(0).integers(1, 256, (400, 5, 7, 3), dtype=np.uint8)


def apply(preprocess, rows=slice(None), training=True, seed=0, step=0, images=IMAGES):
    indices = np.arange(len(images))[rows]
    return preprocess(images[rows], np.float64, training=training, seed=seed, step=step, indices=indices)


def test_evaluation_only_normalises():
    preprocess = Preprocess(mean=(0.1, 0.2, 0.6), std=(0.5, 1.0, 3.0), pad=2, flip=True)
    assert np.array_equal(
        apply(preprocess, training=False), (IMAGES / 255 - preprocess.mean) / preprocess.std
    )
    grey = IMAGES[..., :1]
    np.testing.assert_allclose(apply(preprocess, training=False, images=grey), (grey / 255 - 0.3) / 1.5)


def test_every_result_is_a_crop_or_its_mirror_image_and_all_occur():
    seen = set()
    for image, result in zip(IMAGES, apply(Preprocess(scale=1, pad=1, flip=True)), strict=True):
        padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
        choices = [(top, left, way) for top in range(3) for left in range(3) for way in (1, -1)]
        (choice,) = [
            (t, i, w) for t, i, w in choices if (padded[t : t + 5, i : i + 7][:, ::w] == result).all()
        ]
        seen.add(choice)
    assert len(seen) == 18


def test_augmentation_depends_on_seed_step_and_example_alone():
    preprocess = Preprocess(pad=4, flip=True)
    whole = apply(preprocess)
    assert np.array_equal(apply(preprocess, [9, 2, 30]), whole[[9, 2, 30]])
    assert apply(preprocess, slice(0)).shape == (0, 5, 7, 3)
    assert not np.array_equal(apply(preprocess, seed=1), whole)
    assert not np.array_equal(apply(preprocess, step=1), whole)


def test_collate():
    x, y = collate([(IMAGES[0], 3), (Image.fromarray(IMAGES[1]), 4)])
    assert np.array_equal(x, IMAGES[:2]) and y.tolist() == [3, 4]
    assert collate([(Image.new("L", (7, 5)), 0)])[0].shape == (1, 5, 7, 1)
    with pytest.raises(UsageError, match="shapes"):
        collate([(IMAGES[0], 3), (IMAGES[1, 1:], 4)])


def test_formulas_become_text_and_other_cells_are_unchanged():
    for cell in ("=1+1", "+1", "-cat", "@SUM(A1)", "  =1", "\tcat"):
        assert as_text(cell) == "'" + cell
    assert as_text("cat;=1") == "cat;'=1"
    for cell in ("", "7", "t-shirt", "a=b"):
        assert as_text(cell) == cell
