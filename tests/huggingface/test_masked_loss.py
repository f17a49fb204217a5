"""Fine-tuning on answers alone, from a JSONL file, against a Llama in PyTorch that reads each row by itself.

transformers rounds parts of its Llama to fp32, so the twin here is our own, on the same tensors.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from minitrain import Communicator
from minitrain.interop.huggingface import llama
from minitrain.nn.checks.relative_error import relative_error
from minitrain.recipes.assembly import recipe_trainer
from minitrain.recipes.catalogue import recipe_settings
from tests.huggingface import tiny
from tests.ranks import on_ranks

pytestmark = pytest.mark.live

# Seven rows whose answers have 1 to 20 tokens, so a mean of the micro-batches' means would be far off.
ROWS = [
    ("Light", "s"),
    ("a", "prism makes colours"),
    ("Rays of it", "bend"),
    ("Why?", ""),
    ("To be", " or not"),
    ("The last of the Queries", "!"),
    ("x", "yz"),
]


def twin(weights, tokens):
    import torch

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (12,), weights[f"{name}.weight"], tiny.LLAMA["rms_norm_eps"])

    def turned(x):
        pairs = torch.complex(x[..., :2], x[..., 2:]) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    omega = tiny.LLAMA["rope_theta"] ** -torch.tensor([0, 0.5], dtype=torch.float64)
    angles, x = torch.arange(len(tokens))[:, None] * omega, weights["model.embed_tokens.weight"][tokens]
    for block in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{block}.input_layernorm")
        q, k, v = (
            linear(h, f"{block}.self_attn.{p}_proj").unflatten(1, (-1, 4)).transpose(0, 1) for p in "qkv"
        )
        y = torch.nn.functional.scaled_dot_product_attention(
            turned(q), turned(k), v, is_causal=True, enable_gqa=True
        )
        x = x + linear(y.transpose(0, 1).flatten(1), f"{block}.self_attn.o_proj")
        h = norm(x, f"{block}.post_attention_layernorm")
        gated = torch.nn.functional.silu(linear(h, f"{block}.mlp.gate_proj")) * linear(
            h, f"{block}.mlp.up_proj"
        )
        x = x + linear(gated, f"{block}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def in_pytorch():
    import torch

    weights = {name: torch.tensor(t).double().requires_grad_() for name, t in tiny.llama_tensors().items()}
    logits, targets = [], []
    for prompt, answer in ROWS:
        logits.append(twin(weights, torch.tensor([tiny.START, *(prompt + answer).encode()])))
        targets += [-100] * len(prompt) + [*answer.encode(), tiny.END]
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(targets))
    loss.backward()
    gradients = {name: tensor.grad.numpy() for name, tensor in weights.items()}
    return loss.item(), llama.to_ours(gradients, tiny.shape_of("llama"))


def first_steps(comm, folder):
    """All rows in one batch: in 7 padded windows, in micro-batches of 2 and of 3, and in 4 packed windows."""
    common = {
        "init_from": f"{folder}/llama",
        "data": f"{folder}/rows.jsonl",
        "test_data": f"{folder}/test.jsonl",
    }
    common |= {"precision": "fp64", "context": 32, "stage": "zero3"}
    found = []
    for pack, windows, micro_batch in ((False, 7, 2), (False, 7, 3), (True, 4, 1), (True, 4, 3)):
        settings = recipe_settings(
            "llama", pack=pack, batch_size=windows, micro_batch_size=micro_batch, **common
        )
        trainer, gradients = recipe_trainer(settings, comm), {}
        assert trainer.train_examples.count == windows
        held_out = trainer.evaluate()["loss"]
        loss = trainer.step(lambda t=trainer, g=gradients: g.update(t.gradients()))["loss"]
        found.append((loss, held_out, gradients))
    return found


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_loss_and_gradients_are_those_of_the_whole_batch_padded_or_packed(ranks):
    for name in ("rows.jsonl", "test.jsonl"):
        Path(name).write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in ROWS))
    tiny.write_llama()
    expected_loss, expected = in_pytorch()
    by_rank = [first_steps(Communicator(), ".")] if ranks == 1 else on_ranks(ranks, first_steps, os.getcwd())
    errors = []
    for loss, held_out, gradients in (case for cases in by_rank for case in cases):
        errors += [abs(loss - expected_loss), abs(held_out - expected_loss)]
        errors += [relative_error(gradients[name], expected[name]) for name in expected]
    print(np.max(errors))
    assert np.max(errors) < 1e-10
