"""The published distilgpt2, here and in transformers. `make test-gpt2` installs that and runs these tests."""

from pathlib import Path

import numpy as np
import pytest

from minitrain import models, nn
from minitrain.cli.main import main
from minitrain.interop.huggingface import gpt2
from minitrain.interop.huggingface.tokenizer import load_tokenizer
from minitrain.nn.checks.relative_error import relative_error
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings
from tests.gpt2 import tiny

pytestmark = pytest.mark.live

NAME = "distilbert/distilgpt2"
SOURCE = f"hf:{NAME}"
TEXT = (
    "My Design in this Book is not to explain the Properties of Light by Hypotheses, but to propose and prove "
    "them by Reason and Experiments.\n\n<|endoftext|>  Naïve café, 😀 and the Light of the Light."
)


def in_transformers(name, dtype="float64"):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
    if name != NAME:
        assert not any(report.values()), report
    return model.eval(), AutoTokenizer.from_pretrained(name)


def test_logits_and_every_gradient_agree_in_fp64():
    import torch

    theirs, tokenizer = in_transformers(NAME)
    tokens = load_tokenizer(SOURCE).encode(TEXT)
    assert tokens.tolist() == tokenizer.encode(TEXT)
    x, targets = tokens[:40].reshape(2, 20), tokens[1:41].reshape(2, 20)
    expected = theirs(torch.tensor(x).long()).logits
    # Its own loss, with `labels=`, would be taken in fp32.
    torch.nn.functional.cross_entropy(
        expected.flatten(0, 1), torch.tensor(targets).long().flatten()
    ).backward()

    ours, weights = models.gpt(**tiny.shape_of(SOURCE)), tiny.weights_of(SOURCE)
    parameters = ours.named_parameters()
    for name, parameter in parameters.items():
        parameter.data, parameter.grad = weights[name].astype(np.float64), np.zeros(parameter.shape)
    logits, cache = ours.forward(x, nn.Context())
    ours.backward(nn.token_cross_entropy(logits, targets)[1] / len(x), cache)

    gradients = {name: p.grad.numpy() for name, p in theirs.named_parameters()}
    pairs = {
        name: (parameters[name].grad, gradients.pop(their))
        for name, their in gpt2._names({"layers": 6}).items()
    }
    assert not gradients and pairs.keys() == parameters.keys()
    pairs["logits"] = logits, expected.detach().numpy()
    errors = {name: max(np.abs(a - b).max(), relative_error(a, b)) for name, (a, b) in pairs.items()}
    print(f"logits: {errors['logits']:.0e}; gradients: {max(errors[name] for name in parameters):.0e}")
    assert [name for name, error in errors.items() if not error <= 1e-9] == []


@pytest.mark.parametrize("prompt", ["The colours of the rainbow are", "日本語の文章を"])
def test_greedy_sampling_gives_its_tokens(prompt, capsys):
    model, tokenizer = in_transformers(NAME, "float32")
    given = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**given, do_sample=False, max_new_tokens=20, eos_token_id=None)[0]
    assert len(tokens) == given.input_ids.shape[1] + 20
    assert main(["sample", SOURCE, "--prompt", prompt, "--tokens", "20", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(tokens) + "\n"


@pytest.mark.parametrize(
    ("start", "bound"),
    [
        ({"init_from": SOURCE}, 1e-5),
        ({"layers": 2, "heads": 2, "width": 16, "precision": "fp64", "lr": 0.1}, 1e-12),
    ],
    ids=["fine-tuned", "characters"],
)
def test_transformers_loads_an_export_and_its_tokenizer(start, bound):
    import torch

    Path("text.txt").write_text(TEXT * 10, encoding="utf-8")
    sizes = {"context": 16, "batch_size": 1, "train_steps": 1, "warmup_steps": 0, "test_samples": 1}
    trainer = recipe_trainer(recipe_settings("gpt", data="text.txt", **sizes, **start))
    trainer.fit("run")
    assert main(["export", "run", "--to", "exported"]) == 0

    model, tokenizer = in_transformers("exported", "auto")
    x, _ = trainer.train_examples.load(np.arange(2), trainer.settings)
    tokens = tokenizer.encode(TEXT)
    assert tokens[:32] == x.ravel().tolist() and tokenizer.decode(tokens) == TEXT
    assert relative_error(trainer.predict(x), model(torch.tensor(x)).logits.detach().numpy()) < bound
