"""Schedules as lists of instructions: what each holds, what is refused, and that all train alike."""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from minitrain import Engine, Settings, Trainer, models, nn
from minitrain.engine.guards.schedules import checked_schedule
from minitrain.engine.scheduling import PipelinePlan
from minitrain.errors import UsageError
from minitrain.parallel.schedules import SCHEDULES, most_held
from tests.ranks import on_ranks

WINDOWS = np.random.default_rng(0).integers(0, 13, (25, 7))
TEXT = WINDOWS[:, :-1], WINDOWS[:, 1:]
# The last pipeline stage is on the first rank, and the forward passes are out of order.
V_FILE = """# Four micro-batches.
F1@0 F0@0 F2@0 F3@0 F0@3 B0@3 F1@3 B1@3 F2@3 B2@3 F3@3 B3@3 B0@0 B1@0 B2@0 B3@0
F0@1,F1@1,F0@2,F1@2,F2@1,F3@1,F2@2,F3@2,B0@2,B1@2,B0@1,B1@1,B2@2,B3@2,B2@1,B3@1
"""


def v_shape(ranks, micro_batches, virtual_stages):
    """Down the ranks and up again, with W passes."""
    numbers = range(micro_batches)
    return [
        [("F", k, s) for s in (rank, 2 * ranks - 1 - rank) for k in numbers]
        + [(kind, k, s) for kind in "BW" for s in (2 * ranks - 1 - rank, rank) for k in numbers]
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_can_run_any_number_of_micro_batches(name):
    for ranks, count, virtual in product(
        (1, 2, 3, 5), range(1, 13), (1, 2, 3) if name == "interleaved" else (1,)
    ):
        lists = SCHEDULES[name](ranks, count, virtual)
        assert checked_schedule(lists, ranks, count) == lists


@pytest.mark.parametrize(("name", "held"), [("gpipe", 12), ("1f1b", 4), ("interleaved", 5.5), ("zb-h1", 4)])
def test_the_first_rank_holds_what_the_papers_say(name, held):
    assert most_held(PipelinePlan(name, 4).instructions(12)[0]) == held


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("F0 B0\nF0", "lacks B0@1"),
        ("F0 B0 W0\nF0 B0", "lacks W0@1"),
        ("F0 B0\nF0@2 B0@2", "lacks F0@1"),
        ("F0 F0 B0\nF0 B0", "rank 0 has F0@0 twice"),
        ("F0 B0\nB0 F0", "rank 1 has B0@1 before F0@1"),
        ("F0 F1 B1 B0\nF0 B0 F1 B1", "rank 0 has B1@0 before B0@0"),
        ("F0 B0 F1 B1\nF0 F1 B0 B1", "on rank 0, B0@0 waits for B0@1; on rank 1, F1@1 waits for F1@0"),
        ("F0 B0@1\nF0 B0@0", "rank 1 has F0@1, but pipeline stage 1 is on rank 0"),
        ("F0 B0", "each of the 2 pipeline ranks, but has 1"),
        ("F0 B0\nF0 X0", "line 2: 'X0' is no instruction"),
        ("", "each of the 2 pipeline ranks, but has 0"),
    ],
)
def test_a_faulty_schedule_is_refused_by_its_instruction(text, message):
    Path("mine").write_text(text)
    with pytest.raises(UsageError, match=message):
        PipelinePlan("mine", 2)


def test_what_does_not_fit_a_schedule_is_refused():
    Path("mine").write_text(V_FILE)
    for message, case in {
        "schedules 4 micro-batches, but a replica has 5": lambda: PipelinePlan("mine", 2).instructions(5),
        "or a file that exists": lambda: PipelinePlan("1f2b", 2),
        "cannot have --virtual-stages 2": lambda: PipelinePlan("1f1b", 2, 2),
        "rank 0 has 'F0'": lambda: PipelinePlan(lambda *_: [["F0"], []], 2),
        "micro-batches are 0 to 1": lambda: PipelinePlan(lambda *_: v_shape(2, 3, 2), 2).instructions(2),
    }.items():
        with pytest.raises(UsageError, match=message):
            case()


def train(world, **options):
    """An epoch's batches have 4, 4 and 1 micro-batches. The embedding is tied to the head."""
    model = models.gpt(13, layers=4, heads=2, width=8, context=6, dropout=0.1)
    settings = Settings(
        batch_size=11,
        micro_batch_size=3,
        exact=True,
        clip_norm=0.5,
        bucket_size=0,
        pp_size=world.size,
        **options,
    )
    trainer = Trainer(model, TEXT, TEXT, settings, loss=nn.token_cross_entropy, comm=world)
    records = [trainer.step() for _ in range(3)]
    return (records, trainer.weights_sha256(), trainer.evaluate()), trainer.engine.most_in_flight


def large_messages(world, schedule):
    """Activations of 2 MB, far beyond what an MPI library sends before the receiver is ready."""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    engine = Engine(model, precision="fp64", exact=True, pp_size=world.size, pipeline=schedule, comm=world)
    xs = np.random.default_rng(0).standard_normal((5, 65_536, 4))
    engine.accumulate([(x, None) for x in xs], lambda y, _: ((y * y).sum(axis=1), 2 * y))
    engine.update(0.1)
    return engine.weights_sha256()


def refilled_indices(world, refill, **options):
    """Recomputation reads the indices again, after the caller has gone on to the next micro-batch."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)) for _ in range(4)))
    engine = Engine(model, precision="fp64", recompute=True, pp_size=world.size, comm=world, **options)
    indices, x, passes = np.zeros(3, int), np.ones((3, 4)), []
    for number in range(3):
        indices = indices if refill else indices.copy()
        indices[:] = 3 * number + np.arange(3)
        passes.append(engine.forward(x, indices=indices))
    for each in passes:
        engine.backward(*each)
    return engine.gradients()


PLAIN = {"fp32": {}, "bf16": {"precision": "bf16", "recompute": True, "overlap": True}}


def everything(world):
    with TemporaryDirectory() as folder:
        Path(folder, "v").write_text(V_FILE)
        file = world.all_gather_objects(f"{folder}/v")[0]
        schedules = {name: name for name in SCHEDULES} | {"function": v_shape, "file": file}
        if world.size == 1:
            schedules = {"1f1b": "1f1b"}
        stages = dict(zip(schedules, ("ddp", "zero1", "zero2", "zero3", "ddp", "zero3"), strict=False))
        found = {
            (name, kind): train(world, pipeline=schedule, stage=stages[name], **PLAIN[kind])
            for (name, schedule), kind in product(schedules.items(), PLAIN)
        }
    schedules.pop("file", None)
    found["large"] = {large_messages(world, schedule) for schedule in schedules.values()}
    found["refilled"] = [
        refilled_indices(world, world.size > 1, pipeline=each) for each in schedules.values()
    ]
    return found


@pytest.mark.parametrize(("name", "kind"), list(product([*SCHEDULES, "function", "file"], PLAIN)))
def test_every_schedule_has_the_bits_of_one_process(name, kind):
    alone, _ = on_ranks(1, everything)[0]["1f1b", kind]
    assert [rank[name, kind][0] for rank in on_ranks(2, everything)] == [alone] * 2


@pytest.mark.parametrize(
    ("name", "held"), [("gpipe", [4, 4]), ("1f1b", [2, 1]), ("interleaved", [2.5, 1.5]), ("zb-h1", [2, 2])]
)
def test_a_rank_holds_what_its_schedule_says(name, held):
    assert [rank[name, "fp32"][1] for rank in on_ranks(2, everything)] == held


def test_messages_of_megabytes_hang_no_schedule():
    assert on_ranks(2, everything)[0]["large"] == on_ranks(1, everything)[0]["large"]


def test_forward_and_backward_work_under_any_schedule_with_refilled_indices():
    (alone,) = on_ranks(1, everything)[0]["refilled"]
    for gradients in on_ranks(2, everything)[0]["refilled"]:
        assert all(np.array_equal(gradients[name], alone[name]) for name in alone)


def test_a_b_pass_leaves_the_matrices_gradients_to_the_w_pass():
    from minitrain.parallel.split_backward import SplitBackward

    model = nn.Sequential(norm=nn.LayerNorm(4), inner=nn.Residual(nn.Linear(4, 4)))
    model.initialize()
    split, x = SplitBackward(model), np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)
    y, cache = split.forward(x, nn.Context())
    gradients = {name: parameter.grad for name, parameter in model.named_parameters().items()}
    split.backward(y, cache)
    assert [name for name in gradients if gradients[name].any()] == ["norm.weight", "norm.bias"]
    split.backward(y, cache)
    assert all(gradient.any() for gradient in gradients.values())
