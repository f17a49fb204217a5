"""Muon against PyTorch's, which iterates in bfloat16, and so agrees only to a few per cent of a step."""

import numpy as np
import pytest

from minitrain import optim

pytestmark = pytest.mark.live


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_muon_takes_pytorchs_steps(torch, shape):
    rng = np.random.default_rng(0)
    start = rng.standard_normal(shape)
    ours, state, theirs = start.copy(), {"momentum": np.zeros(shape)}, torch.tensor(start, requires_grad=True)
    reference = torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for count in range(1, 6):
        gradient = rng.standard_normal(shape)
        theirs.grad = torch.tensor(gradient)
        reference.step()
        optim.Muon(0.1).update(ours, gradient, state, lr=0.1, count=count, decay=True)
    assert np.linalg.norm(ours - theirs.detach().numpy()) < 0.03 * np.linalg.norm(ours - start)
