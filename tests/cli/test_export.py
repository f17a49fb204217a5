"""The export, run through a forward pass in PyTorch's layouts. tests/pytorch loads it into PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from minitrain import Settings, Trainer, nn
from minitrain.cli.main import main
from minitrain.errors import UsageError
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings
from minitrain.runs.checkpoint_file import CheckpointReader

IMAGES = np.random.default_rng(0).integers(256, size=(20, 20, 24, 3), dtype=np.uint8)


def train(recipe, **flags):
    labels = np.arange(20) % 4
    np.savez("colour.npz", x_train=IMAGES, y_train=labels, x_test=IMAGES, y_test=labels)
    flags = {"precision": "fp64", "steps": 2, "batch_size": 10} | flags
    trainer = recipe_trainer(recipe_settings(recipe, data="colour.npz", **flags))
    trainer.fit("run")
    return trainer


def export(*flags):
    assert main(["export", "run", "--to", "model.safetensors", "--overwrite", *flags]) == 0
    return load_file("model.safetensors")


def linear(x, tensors, name):
    return x.reshape(len(x), -1) @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]


def test_convnet_logits_with_channels_first():
    trainer, tensors = train("xla-convnet"), export()
    x = (IMAGES.transpose(0, 3, 1, 2) / 255 - 0.1307) / 0.3081
    for number in (1, 2):
        of = {key: value[:, None, None] for key, value in tensors.items() if value.ndim == 1}
        windows = sliding_window_view(x, (5, 5), axis=(2, 3))
        x = (
            np.einsum("nchwij,ocij->nohw", windows, tensors[f"conv{number}.weight"])
            + of[f"conv{number}.bias"]
        )
        x = sliding_window_view(x, (2, 2), axis=(2, 3))[:, :, ::2, ::2].max(axis=(4, 5)).clip(0)
        x = (x - of[f"bn{number}.running_mean"]) / np.sqrt(of[f"bn{number}.running_var"] + 1e-5)
        x = x * of[f"bn{number}.weight"] + of[f"bn{number}.bias"]
    logits = linear(linear(x, tensors, "fc1").clip(0), tensors, "fc2")
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(trainer.predict(IMAGES), expected, atol=1e-12)


def test_mlp_logits_on_colour_images_with_channels_first():
    trainer, tensors = train("mlp", hidden=(6,)), export()
    expected = linear(linear(IMAGES.transpose(0, 3, 1, 2) / 255, tensors, "fc1").clip(0), tensors, "fc2")
    np.testing.assert_allclose(trainer.predict(IMAGES), expected, atol=1e-12)


def test_a_mixed_precision_resnet_exports_its_master_weights():
    weights, tensors = train("mlx-resnet", arch="resnet8", precision="bf16", steps=1).weights(), export()
    assert tensors.keys() == weights.keys()
    assert {tensor.dtype for tensor in tensors.values()} == {np.dtype(np.float32)}
    assert np.array_equal(tensors["fc.weight"], weights["fc.weight"].T)
    assert np.array_equal(tensors["conv.weight"][5, 2, 0, 1], weights["conv.weight"][0, 1, 2, 5])


def test_the_average_is_exported_on_request():
    train("mlp", hidden=(6,), ema=0.9)
    reader = CheckpointReader(Path("run/checkpoint.h5"))
    average = reader.read("ema/fc2.weight").T
    reader.close()
    assert np.array_equal(export("--ema")["fc2.weight"], average)
    assert not np.array_equal(export()["fc2.weight"], average)


def own_run(model, x=IMAGES / 255, out="run", **settings):
    trainer = Trainer(
        model, (x, np.arange(20) % 4), settings=Settings(**{"steps": 1, "precision": "fp64"} | settings)
    )
    trainer.fit(out)
    return trainer


def own_cnn():
    return nn.Sequential(conv=nn.Conv2d(3, 2, 1), flat=nn.Flatten(), fc=nn.Linear(20 * 24 * 2, 4))


def forget_the_layouts():
    config = json.loads(Path("run/config.json").read_text())
    del config["torch_layouts"]
    Path("run/config.json").write_text(json.dumps(config))


def test_a_programs_own_cnn_gives_its_logits_with_channels_first(capsys):
    trainer, tensors = own_run(own_cnn()), export()
    x = np.einsum("nhwc,oc->nohw", IMAGES / 255, tensors["conv.weight"][:, :, 0, 0])
    expected = linear(x + tensors["conv.bias"][:, None, None], tensors, "fc")
    np.testing.assert_allclose(trainer.predict(IMAGES / 255), expected, atol=1e-12)
    assert "note" not in capsys.readouterr().err


def test_a_programs_own_mlp_takes_the_channels_from_its_data():
    trainer = own_run(nn.Sequential(flat=nn.Flatten(), fc=nn.Linear(20 * 24 * 3, 4)))
    expected = linear(IMAGES.transpose(0, 3, 1, 2) / 255, export(), "fc")
    np.testing.assert_allclose(trainer.predict(IMAGES / 255), expected, atol=1e-12)


def test_an_embedding_is_not_transposed_and_a_tied_weight_has_every_name():
    table = nn.Embedding(5, 3)
    model = nn.Sequential(tokens=table, head=nn.Unembedding(table), flat=nn.Flatten(), fc=nn.Linear(10, 4))
    weights, tensors = own_run(model, np.arange(40).reshape(20, 2) % 5).weights(), export()
    assert np.array_equal(tensors["tokens.weight"], weights["tokens.weight"])
    assert np.array_equal(tensors["head.weight"], weights["tokens.weight"])
    assert np.array_equal(tensors["fc.weight"], weights["fc.weight"].T)


def test_a_gpt_run_exports_its_tied_head_and_starts_another_run():
    Path("text.txt").write_text("to be or not to be " * 40)
    flags = {"data": "text.txt", "layers": 1, "heads": 2, "width": 8, "context": 4, "steps": 1}
    trainer = recipe_trainer(recipe_settings("gpt", **flags))
    trainer.fit("run")
    weights, tensors = trainer.weights(), export()
    assert np.array_equal(tensors["head.weight"], weights["tokens.weight"])
    assert np.array_equal(tensors["block1.mlp.branch.up.weight"], weights["block1.mlp.branch.up.weight"].T)
    started = recipe_trainer(recipe_settings("gpt", init_from="model.safetensors", **flags))
    assert started.weights_sha256() == trainer.weights_sha256()


def test_an_older_run_of_a_programs_own_model_is_transposed_and_the_rest_is_said(capsys):
    trainer = own_run(own_cnn())
    forget_the_layouts()
    tensors = export()
    assert tensors["conv.weight"].shape == (2, 3, 1, 1)
    assert np.array_equal(tensors["fc.weight"], trainer.weights()["fc.weight"].T)
    assert "H, W, C order" in capsys.readouterr().err


def strip_metadata(*kept):
    with safe_open("model.safetensors", "np") as file:
        metadata = {key: value for key, value in file.metadata().items() if key in kept}
    save_file(load_file("model.safetensors"), "model.safetensors", metadata)


# Version 0.1.0 wrote no layouts into the file, and PyTorch writes no metadata at all.
@pytest.mark.parametrize(
    ("older_run", "kept"),
    [(False, ["minitrain", "layouts"]), (False, []), (True, ["minitrain", "layouts"]), (True, ["minitrain"])],
)
def test_init_from_undoes_the_export_of_an_own_model(older_run, kept):
    trained = own_run(own_cnn())
    if older_run:
        forget_the_layouts()
    export()
    strip_metadata(*kept)
    started = own_run(own_cnn(), out="next", steps=0, init_from="model.safetensors")
    assert started.weights_sha256() == trained.weights_sha256()


@pytest.mark.parametrize("recipe", ["mlp", "xla-convnet"])
def test_init_from_undoes_a_released_export_of_a_recipe(recipe):
    trained = train(recipe)
    export()
    strip_metadata("minitrain", "recipe")
    settings = recipe_settings(recipe, data="colour.npz", precision="fp64", init_from="model.safetensors")
    assert recipe_trainer(settings).weights_sha256() == trained.weights_sha256()


def test_init_from_refuses_a_damaged_file_and_another_model():
    own_run(own_cnn())
    export()
    other = nn.Sequential(conv=nn.Conv2d(3, 3, 1), flat=nn.Flatten(), fc=nn.Linear(20 * 24 * 3, 4))
    with pytest.raises(UsageError, match=r"conv\.\w+ is .* in the model"):
        own_run(other, out="next", init_from="model.safetensors")
    Path("model.safetensors").write_bytes(Path("model.safetensors").read_bytes()[:2000])
    for name in ("model.safetensors", "missing.safetensors"):
        with pytest.raises(UsageError, match=f"{name} cannot be read"):
            own_run(own_cnn(), out="next", init_from=name)


@pytest.mark.parametrize(
    "theirs", [lambda p: p.write_text("notes"), lambda p: save_file({"a": np.ones(2)}, p)]
)
def test_another_file_is_replaced_only_on_request(theirs, capsys):
    train("mlp", hidden=(6,))
    theirs(target := Path("model.safetensors"))
    before = target.read_bytes()
    assert main(["export", "run", "--to", str(target)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert target.read_bytes() == before
    assert "fc1.weight" in export()


def test_refusals_write_nothing(capsys, tmp_path):
    train("mlp", hidden=(6,))

    def refused(arguments):
        assert main(["export", *arguments.split()]) == 2
        return capsys.readouterr().err

    assert "is that a run folder" in refused("nowhere --to a.safetensors")
    assert "ends in .safetensors" in refused("run --to run/checkpoint.h5 --overwrite")
    assert "without --ema" in refused("run --to a.safetensors --ema")
    checkpoint = Path("run/checkpoint.h5")
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    assert "damaged" in refused("run --to a.safetensors")
    assert not list(tmp_path.glob("*safetensors*"))
