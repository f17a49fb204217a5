"""A Llama with experts against the same model in PyTorch, whose gradients come from autograd."""

import numpy as np
import pytest

from minitrain import Engine, models, nn, optim
from tests.ranks import on_ranks

pytestmark = pytest.mark.live

WINDOWS = np.random.default_rng(0).integers(0, 13, (7, 9))
PARTS = [slice(start, start + 2) for start in range(0, 8, 2)]  # The last has one example.
EXPERTS, STEPS, LR = 4, 5, 0.5


def ours(world):
    model = models.llama(13, layers=2, heads=2, width=8, ffn_width=6, experts=EXPERTS)
    engine = Engine(model, optim.SGD(), precision="fp64", ep_size=world.size, comm=world)
    start = {name: tensor * (1 if "norm" in name else 15) for name, tensor in engine.weights().items()}
    engine.load_weights(start)  # Large enough for the routers to have opinions.
    means = []
    for _ in range(STEPS):
        batches = [(WINDOWS[part, :-1], WINDOWS[part, 1:]) for part in PARTS[world.rank :: world.size]]
        means.append(engine.accumulate(batches, nn.token_cross_entropy))
        engine.update(LR)
    return start, means, engine.weights()


def losses_in_torch(torch, weights, windows):
    """Every expert runs on every token, and a mask keeps the two likeliest."""
    functional = torch.nn.functional

    def norm(x, name):
        return functional.rms_norm(x, (8,), weights[f"{name}.weight"], 1e-5)

    def turned(x):
        angles = torch.outer(torch.arange(8.0).double(), 10_000 ** -(torch.arange(0, 4, 2).double() / 4))
        z = torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], dim=-1)

    x, balance = weights["tokens.weight"][windows[:, :-1]], 0
    for block in ("block1", "block2"):
        at = f"{block}.attention.branch"
        qkv = norm(x, f"{at}.norm") @ weights[f"{at}.qkv.weight"]
        q, k, v = qkv.unflatten(2, (2, 3, 4)).permute(3, 0, 2, 1, 4)
        y = functional.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x = x + y.transpose(1, 2).flatten(2) @ weights[f"{at}.out.weight"]

        at, normed = f"{block}.mlp.branch.mixture", norm(x, f"{block}.mlp.branch.norm")
        p = (normed @ weights[f"{at}.router.weight"]).softmax(-1)
        is_chosen = torch.zeros_like(p).scatter(-1, p.topk(2).indices, 1)
        balance = balance + 0.01 * EXPERTS * (is_chosen.mean((0, 1)) / 2 * p.mean((0, 1))).sum()
        for e in range(EXPERTS):
            gate, up = (normed @ weights[f"{at}.experts.{e}.up.weight"]).chunk(2, dim=-1)
            y = (functional.silu(gate) * up) @ weights[f"{at}.experts.{e}.down.weight"]
            x = x + (p * is_chosen)[..., e, None] * y
    logits = norm(x, "norm") @ weights["tokens.weight"].T
    return torch.stack([functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()), balance])


def test_training_on_two_expert_ranks_matches_pytorch(torch):
    start, means, end = on_ranks(2, ours)[0]
    weights = {name: torch.tensor(tensor, requires_grad=True) for name, tensor in start.items()}
    optimizer, windows = torch.optim.SGD(weights.values(), lr=LR), torch.tensor(WINDOWS)
    for found in means:
        both = sum(losses_in_torch(torch, weights, windows[part]) * len(windows[part]) / 7 for part in PARTS)
        assert (found["loss"], found["balance"]) == pytest.approx(
            (both.sum().item(), both[1].item()), rel=1e-10
        )
        optimizer.zero_grad()
        both.sum().backward()
        optimizer.step()
    errors = [
        np.abs(end[name] - weights[name].detach().numpy()).max() / np.abs(end[name]).max() for name in end
    ]
    print(f"largest relative difference: {max(errors):.1e}")
    assert max(errors) <= 1e-10
