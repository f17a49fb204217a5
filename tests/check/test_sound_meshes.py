"""Seeded random meshes raise no alarm. SOUND_MESHES=100 tries more of them."""

import itertools
import os
import random
import warnings

import numpy as np
import pytest

from minitrain import Communicator, Settings, Trainer, models, nn
from minitrain.check.comparisons import Check
from minitrain.engine.split_window import require_even_blocks
from minitrain.errors import UsageError
from tests.ranks import on_ranks

COUNT = int(os.environ.get("SOUND_MESHES", 12))


def drawn(seed, ranks):
    """A model, its data and loss, and settings, which may not fit together."""
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    kind, mesh, left = pick(["gpt", "llama", "llama", "experts", "experts", "mlp", "cnn"]), {}, ranks
    axes = {"gpt": "tp pp cp", "llama": "tp pp cp", "experts": "ep tp pp cp"}.get(kind, "tp pp").split()
    for axis in rng.permutation(axes):
        mesh[f"{axis}_size"] = size = pick([n for n in range(1, left + 1) if left % n == 0])
        left //= size
    dropout, examples = pick([0, 0.2]), pick([7, 12])
    if kind in ("mlp", "cnn"):
        x, targets, loss = (
            rng.normal(size=(examples, 4, 4, 2)),
            rng.integers(3, size=examples),
            nn.cross_entropy,
        )
        act = nn.GELU()  # In several places.
        first = [nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm(2), act] * (kind == "cnn")
        dense = [nn.Linear(32, 12), act, nn.Dropout(dropout), nn.Linear(12, 12), act, nn.Linear(12, 3)]
        model, mesh["bucket_size"] = nn.Sequential(*first, nn.Flatten(), *dense), pick([0, 1000])
    else:
        x, targets, loss = *rng.integers(11, size=(2, examples, 24)), nn.token_cross_entropy
        targets[rng.random(targets.shape) < pick([0, 0.4])] = -100
        heads = max(mesh["tp_size"], 2)
        shape = {"layers": pick([2, 3]), "heads": heads, "width": 4 * heads, "dropout": dropout}
        if kind == "gpt":
            model = models.gpt(11, context=24, **shape)
        else:
            model = models.llama(
                11, tied=pick([True, False]), experts=2 * ranks if kind == "experts" else None, **shape
            )
        mesh |= {
            "lora_rank": pick([None, None, None, 2]),
            "context_blocks": pick([None, None, 2 * mesh["cp_size"]]),
        }
    settings = Settings(
        **mesh,
        stage=pick(["ddp", "zero1", "zero2", "zero3"]),
        precision=pick(["fp32", "fp32", "fp64", "bf16", "fp16"]),
        optimizer=pick(["sgd", "adam", "adamw", "muon"]),
        pipeline=pick(["gpipe", "1f1b", "interleaved", "zb-h1"]) if mesh["pp_size"] > 1 else "1f1b",
        collectives=pick(["ordered"] * 8 + ["ring", "mpi"]),
        batch_size=pick([5, 8]),
        micro_batch_size=pick([None, 2]),
        clip_norm=pick([None, 0.1]),
        recompute=pick([False, True]),
        overlap=pick([False, True]),
        seed=seed,
        steps=2,
    )
    require_even_blocks(24, settings.context_blocks or 1)  # Training would refuse it only in its first step.
    return model, (x, targets), loss, settings


def checked(world, count):
    return dict(itertools.islice(checks(world), count))


def checks(world):
    """Draws that training itself refuses are passed over."""
    warnings.simplefilter("ignore")
    comms = {name: Communicator(name) for name in ("ordered", "ring", "mpi")}
    for seed in itertools.count(1000 * world.size + 1):
        try:
            model, data, loss, settings = drawn(seed, world.size)
            Trainer(
                drawn(seed, world.size)[0], data, (), settings, loss=loss, comm=comms[settings.collectives]
            )
        except UsageError:
            continue

        def make(model, settings, comm, data=data, loss=loss):
            return Trainer(model, data, (), settings, loss=loss, comm=comm)

        check = Check(make, model, settings, len(data[0]), world, exact=False)
        changed = {k: v for k, v in vars(settings).items() if v != getattr(Settings, k)}
        yield (
            f"{seed}: {changed}",
            [(c.fails, c.findings and len(c.findings.pairs), str(c)) for c in check.comparisons()],
        )


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "share"), [(2, 0.4), (3, 0.15), (4, 0.45)])
def test_no_alarm(ranks, share):
    results = on_ranks(ranks, checked, round(COUNT * share))[0]
    alarms = [f"{mesh}\n{text}" for mesh, lines in results.items() for fails, _, text in lines if fails]
    assert not alarms, "\n\n".join(alarms)
    assert all(any(pairs and pairs > 50 for _, pairs, _ in lines) for lines in results.values())
    print(
        *(f"{mesh}\n  " + "\n  ".join(line[2] for line in lines) for mesh, lines in results.items()), sep="\n"
    )
