"""Sets whose parts, size or labels the user names: --test-data, --image-size and tables of labels."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from minitrain.cli import train
from minitrain.cli.main import main
from minitrain.data import load, load_inputs
from minitrain.errors import UsageError
from tests.data.writers import (
    assert_holds,
    assert_refused,
    by_key,
    examples,
    save_cifar10,
    save_npz,
    save_pictures,
)


def save_rows(path, images, labels):
    path.parent.mkdir(exist_ok=True)
    np.savetxt(path, np.column_stack([images.reshape(len(images), -1), labels]), "%d", ",")
    return path


def save_flat(folder, images):
    folder.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image.squeeze()).save(folder / f"{index:02}.png")


def test_files_whose_names_say_nothing(tmp_path):
    arrays = examples()
    source, test = save_rows(tmp_path / "d.tra", *arrays[:2]), save_rows(tmp_path / "d.tes", *arrays[2:])
    assert_refused(tmp_path, "--test-data")
    assert len(load(source).test) == 3
    assert_holds(load(source, test_data=test), arrays)
    save_rows(test, *examples(1)[:2])
    assert_holds(load(source, test_data=test), arrays[:2] + examples(1)[:2])


def test_numbered_class_folders_go_with_a_table_of_numbers(tmp_path):
    arrays = examples()
    save_pictures(tmp_path / "pictures", *arrays[:2])
    save_rows(tmp_path / "rows.csv", *arrays[2:])
    assert_holds(load(tmp_path / "pictures", test_data=tmp_path / "rows.csv"), arrays)
    assert_holds(load(tmp_path / "rows.csv", test_data=tmp_path / "pictures"), arrays[2:] + arrays[:2])


def test_test_images_among_the_class_folders_are_refused(tmp_path):
    save_pictures(tmp_path, *examples()[:2])
    save_pictures(tmp_path / "held", *examples()[2:])
    with pytest.raises(UsageError, match="would be trained on"):
        load(tmp_path, test_data=tmp_path / "held")


def test_images_beside_the_class_folders_are_counted_in_the_description(tmp_path):
    save_pictures(tmp_path, *examples()[:2])
    shutil.copy(tmp_path / "0/000.png", tmp_path / "loose.png")
    assert "not used: 1 beside the class folders" in load(tmp_path).description


def test_the_named_test_set_replaces_the_sources_own_and_may_be_in_another_format(tmp_path):
    arrays, other = examples(side=32, channels=3), examples(1, side=32, channels=3)
    save_cifar10(tmp_path / "cifar", arrays)
    save_pictures(tmp_path / "mine", *other[2:])
    for source in (tmp_path / "cifar", tmp_path / "cifar/data_batch_2"):
        assert_holds(load(source, test_data=tmp_path / "mine"), arrays[:2] + other[2:])
    with pytest.raises(UsageError, match="has no labels"):
        load(tmp_path / "cifar", test_data=tmp_path / "mine/0")


@pytest.mark.parametrize(
    "names",
    [("a/m_train.csv", "b/m_test.csv"), ("train/train.csv", "test/test.csv"), ("train/d.csv", "val/d.csv")],
)
def test_splits_in_subfolders_of_their_own(tmp_path, names):
    arrays = examples()
    save_rows(tmp_path / names[0], *arrays[:2])
    save_rows(tmp_path / names[1], *arrays[2:])
    assert_holds(load(tmp_path), arrays)
    (tmp_path / names[1]).rename((tmp_path / names[1]).with_name("other_test.csv"))
    assert_refused(tmp_path, "2 data sets")


@pytest.mark.parametrize("named", [False, True])
def test_one_npz_an_array(tmp_path, named):
    for key, array in by_key(arrays := examples()).items():
        np.savez(tmp_path / f"set-{key}.npz", **{key if named else "arr_0": array})
    assert_holds(load(tmp_path), arrays)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,label", "{0:02}.png,{1}"),
        ("", "{0:02}.png {1}"),
        (";image;kind", "{0};{2}/{0:02}.png;{1}"),
        ("class,id,width", "{1},{0:02},6"),
        ("", "{0:02}.png\tn{1}\t0\t0\t5\t5"),
    ],
)
def test_a_table_labels_a_flat_folder(tmp_path, header, row):
    arrays, folder = examples(counts=(9, 6)), tmp_path / "set"
    for split, images, labels in (("train", *arrays[:2]), ("test", *arrays[2:])):
        save_flat(folder / split, images)
        rows = [row.format(index, label, split) for index, label in enumerate(labels)]
        (folder / f"{split}.csv").write_text("\n".join([header, *reversed(rows)]))
    for source in (folder, folder / "train", shutil.make_archive(tmp_path / "packed", "zip", folder)):
        assert_holds(load(source), arrays)
    assert_refused(folder / "train.csv", "name their folder")


def test_tables_that_must_not_label(tmp_path):
    x_train, y_train, x_test, _ = examples()
    save_flat(tmp_path / "train", x_train)
    save_flat(tmp_path / "test", x_test)
    rows = ["id,label", *(f"{index:02}.png,{label}" for index, label in enumerate(y_train))]
    for name in ("labels.csv", "test/sample_submission.csv"):
        (tmp_path / name).write_text("\n".join(rows))
    assert "test has no labels" in load(tmp_path).description
    for spoilt, cause in ((rows[:-1], "0 rows for"), ([*rows, "03.png,2"], "2 rows for")):
        (tmp_path / "labels.csv").write_text("\n".join(spoilt))
        assert_refused(tmp_path, "labels.csv", cause)
        assert load_inputs(tmp_path / "train").labels is None
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    (tmp_path / "train.csv").write_text("\n".join(rows).replace(",2", ",1"))
    assert_refused(tmp_path, "disagree")


def test_folders_called_images_are_no_classes(tmp_path):
    arrays = examples()
    for label in range(3):
        save_flat(tmp_path / f"train/n{label}/images", arrays[0][arrays[1] == label])
    save_flat(tmp_path / "test/images", arrays[2])
    save_flat(tmp_path / "val/images", arrays[2])
    table = "".join(f"{index:02}.png\tn{label}\t0\t0\t5\t5\n" for index, label in enumerate(arrays[3]))
    (tmp_path / "val/val_boxes.txt").write_text(table)
    for test in (None, tmp_path / "val", tmp_path / "val/images"):
        assert_holds(load(tmp_path / "train", test_data=test), arrays)


def test_arrays_and_files_are_resized_as_pillow_resizes_them(tmp_path):
    arrays = examples(side=9, channels=3)
    arrays[2] = arrays[2][:, :7]
    save_pictures(tmp_path / "files/train", *arrays[:2])
    save_pictures(tmp_path / "files/test", *arrays[2:])
    sources = [tmp_path / "files", save_npz(tmp_path / "set.npz", arrays)]
    for index in (0, 2):
        arrays[index] = np.array([Image.fromarray(x).resize((5, 5), Image.BILINEAR) for x in arrays[index]])
    for source in sources:
        assert_refused(source, "--image-size")
        assert_holds(load(source, image_size=5), arrays)


def test_a_run_keeps_both_for_resuming_and_predicting(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_rows(tmp_path / "d.tra", *examples()[:2])
    save_pictures(tmp_path / "others", *examples(side=9)[2:])
    flags = ["--test-data", "others", "--image-size", "4"]
    assert train.main("ddp", ["--data", "d.tra", *flags, "--hidden", "4", "--out", "run"]) == 0
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert (config["test_data"], config["image_shape"]) == (str(tmp_path / "others"), [4, 4, 1])
    assert main(["data", "show", "d.tra", *flags]) == 0
    assert config["data_fingerprint"] in capsys.readouterr().out
    (tmp_path / "others").rename("moved")
    assert train.main("ddp", ["--resume", "run", "--test-data", "moved", "--epochs", "2"]) == 0
    assert train.main("ddp", ["--resume", "run", "--test-data", "d.tra", "--epochs", "3"]) == 2
    assert train.main("ddp", ["--resume", "run", "--image-size", "5", "--epochs", "3"]) == 2
    assert main(["predict", "run", "--out", "own.csv"]) == 0
    assert main(["predict", "run", "--data", "moved", "--out", "named.csv"]) == 0
    own, named = (np.genfromtxt(name, delimiter=",", names=True) for name in ("own.csv", "named.csv"))
    assert len(own) == 6 and own["probability"].tolist() == named["probability"].tolist()


def test_a_run_among_the_class_folders_is_no_class(tmp_path):
    images, labels, _, _ = examples()
    save_pictures(tmp_path, images, labels)
    assert train.main("ddp", ["--data", ".", "--hidden", "4", "--out", "run"]) == 0
    shutil.copy("0/000.png", "run/sample.png")
    assert load(tmp_path).class_names == ("0", "1", "2")
