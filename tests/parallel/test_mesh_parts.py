"""What a mesh costs, a loop of one's own on it, and what it refuses."""

import warnings
from functools import reduce

import numpy as np
import pytest

from minitrain import Engine, Settings, Trainer, models, nn
from minitrain.comm.mesh import Mesh
from minitrain.engine.placement import place
from minitrain.errors import UsageError
from minitrain.parallel.slicing import Slicing
from minitrain.parallel.tensor import ColumnParallelLinear, RowParallelLinear
from minitrain.parallel.tree_sum import tree_sum
from tests.ranks import on_ranks

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((12, 8)), RNG.integers(0, 4, 12)
WINDOWS = RNG.integers(0, 13, (12, 9))
TEXT = WINDOWS[:, :-1], WINDOWS[:, 1:]


class Square(nn.Layer):
    is_elementwise = True

    def forward(self, x, context):
        return x * x, x

    def backward(self, dy, cache):
        return 2 * cache * dy


class Gated(nn.Layer):
    """y = down(up(x)²) + x, where nobody can see what lies between the two."""

    def __init__(self):
        self.up, self.down = ColumnParallelLinear(8, 12), RowParallelLinear(12, 8)

    def forward(self, x, context):
        hidden, up = self.up.forward(x, context)
        y, down = self.down.forward(hidden * hidden[:, ::-1], context)
        return y + x, (up, hidden, down)

    def backward(self, dy, cache):
        up, hidden, down = cache
        dproduct = self.down.backward(dy, down)
        return self.up.backward((dproduct + dproduct[:, ::-1]) * hidden[:, ::-1], up) + dy


def own_model():
    dropout, tied = nn.Dropout(0.2), nn.Linear(8, 8)
    pair = nn.Sequential(ColumnParallelLinear(8, 4), Square(), RowParallelLinear(4, 8))
    return nn.Sequential(tied, dropout, nn.LayerNorm(8), Gated(), pair, dropout, tied, nn.Linear(8, 4))


def own_loop(world, **options):
    """It fills one array anew for each micro-batch, and does not mark the last."""
    engine = Engine(own_model(), precision="fp64", exact=True, bucket_size=0, clip_norm=0.1, **options)
    data, x = engine.mesh.data, np.empty((2, 8))
    for _ in range(3):
        for start in range(2 * data.rank, 12, 2 * data.size):
            x[...] = X[start : start + 2]
            logits, cache = engine.forward(x)
            engine.backward(
                None if logits is None else nn.cross_entropy(logits, Y[start : start + 2])[1], cache
            )
        engine.update(0.01)
    return engine


def gpt_costs(world, **mesh):
    model = models.gpt(13, layers=4, heads=4, width=64, context=8)
    settings = Settings(batch_size=12, micro_batch_size=2, **mesh)
    trainer = Trainer(model, TEXT, (), settings, loss=nn.token_cross_entropy, comm=world)
    engine = trainer.engine
    for group in engine.mesh.groups.values():
        group.traffic.clear()
    trainer.step()
    whole = sum(parameter.size for parameter in model.named_parameters().values())
    return {
        "share": sum(unit.size for unit in engine.units) / whole,
        "sent": {name: group.bytes_sent for name, group in engine.mesh.groups.items()},
        "held": engine.most_in_flight,
    }


def large_messages(world, schedule):
    """Activations of 4 MB, far beyond what an MPI library sends without waiting for the receiver."""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    engine = Engine(model, precision="fp64", pp_size=world.size, pipeline=schedule, comm=world)
    for number in range(5):
        engine.backward(*engine.forward(np.random.default_rng(number).standard_normal((131_072, 4))))
    return engine.gradients(), engine.mesh.pipeline.traffic["send_receive"].bytes_sent


def said(case):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            case()
        except UsageError as error:
            return str(error)
    return "".join(str(warning.message) for warning in caught)


def refusals(world):
    def gpt(**options):
        return lambda: Engine(models.gpt(13, layers=2, heads=6, width=12, context=8), **options)

    def shares_by_rank():
        engine = Engine(own_model(), tp_size=2)
        engine.backward(*engine.forward(X[world.rank :: world.size]))
        engine.update(0.1)

    cases = {
        "ranks": gpt(tp_size=3),
        "heads": gpt(tp_size=4),
        "layers": gpt(pp_size=4),
        "slices": gpt(tp_size=2, slices=4),
        "exact": gpt(tp_size=2, exact=True),
        "features": lambda: Engine(own_model(), tp_size=4, slices=8),
        "nothing": lambda: Engine(models.resnet((6, 6, 1), 3, depth=8), tp_size=2),
        "examples": shares_by_rank,
        "no outputs": lambda: nn.cross_entropy(None, Y),
    }
    return {name: said(case) for name, case in cases.items()}


def terms(slices):
    return list(np.random.default_rng(slices).standard_normal((slices, 5, 7)).astype(np.float32))


def everything(world):
    mesh = Mesh(world, 2, 2)
    three = world.split(world.rank < 3)
    trees = {
        (group.size, slices): tree_sum(np.array_split(terms(slices), group.size)[group.rank], group)
        for group in (world, three, mesh.tensor)
        for slices in (12, 24)
    }
    engines = [
        own_loop(world, slices=4, tp_size=2, pp_size=2),
        own_loop(world, slices=4, pp_size=2, pipeline="gpipe"),
    ]
    return {
        "groups": {name: group.all_gather_objects(world.rank) for name, group in mesh.groups.items()},
        "one meter": all(group.meter is world.meter for group in mesh.groups.values()),
        "trees": trees,
        "own": [engine.weights_sha256() for engine in engines],
        "own weights": engines[0].weights(),
        "placement": engines[0].placement,
        "tp2": gpt_costs(world, tp_size=2, pp_size=2, stage="ddp"),
        "tp4": gpt_costs(world, tp_size=4),
        "1f1b": gpt_costs(world, pp_size=4),
        "gpipe": gpt_costs(world, pp_size=4, pipeline="gpipe"),
        "large": [large_messages(world, schedule) for schedule in ("1f1b", "gpipe")],
        "refusals": refusals(world),
    }


@pytest.fixture
def out():
    return on_ranks(4, everything)


def test_the_mesh_names_its_groups(out):
    assert out[3]["groups"] == {"data": [3], "pipeline": [1, 3], "tensor": [2, 3]}
    assert out[3]["one meter"]


def test_the_tree_sum_has_one_order_on_any_number_of_ranks(out):
    def tree(values):
        return (
            values[0]
            if len(values) == 1
            else tree(values[: len(values) // 2]) + tree(values[len(values) // 2 :])
        )

    assert {size for rank in out for size, _ in rank["trees"]} == {1, 2, 3, 4}
    for rank in out:
        for (_, slices), total in rank["trees"].items():
            assert np.array_equal(total, tree(terms(slices)))
            assert not np.array_equal(total, reduce(np.add, terms(slices)))


def test_a_loop_and_a_model_of_ones_own_run_on_a_mesh(out):
    assert out[0]["own"] == [own_loop(None, slices=4).weights_sha256()] * 2
    for name, tensor in own_loop(None).weights().items():
        np.testing.assert_allclose(out[0]["own weights"][name], tensor, atol=1e-10, rtol=0)
    assert out[0]["placement"]["split"] == [
        *("3.up.weight", "3.up.bias", "3.down.weight"),
        *("4.0.weight", "4.0.bias", "4.2.weight"),
    ]


def test_a_rank_holds_its_share_of_the_parameters(out):
    for case in ("tp2", "tp4", "1f1b"):
        shares = [rank[case]["share"] for rank in out]
        print(case, [f"{4 * share - 1:+.1%}" for share in shares])
        assert shares == pytest.approx([1 / 4] * 4, rel=0.1)


def test_traffic_is_megatrons(out):
    activation = 12 * 8 * 64 * 4
    for case, all_reduces, ranks in (("tp4", 4 * 4 + 2, 4), ("tp2", 4 * 2 + 1, 2)):
        formula = all_reduces * 2 * activation * (ranks - 1) / ranks
        sent = [rank[case]["sent"]["tensor"] for rank in out]
        print(case, [f"{each / formula - 1:+.2%}" for each in sent])
        assert sent == pytest.approx([formula] * 4, rel=0.02)
    tie = 13 * 64 * 4
    expected = [activation + tie, 2 * activation, 2 * activation, activation + tie]
    assert [rank["1f1b"]["sent"]["pipeline"] for rank in out] == expected


def test_1f1b_holds_fewer_micro_batches_than_gpipe(out):
    assert [rank["1f1b"]["held"] for rank in out] == [4, 3, 2, 1]
    assert [rank["gpipe"]["held"] for rank in out] == [6] * 4


def test_messages_of_megabytes_do_not_deadlock(out):
    alone, _ = on_ranks(1, large_messages, "1f1b")[0]
    for gradients, sent in out[1]["large"]:
        assert sent >= 10 * 4_000_000
        assert all(np.array_equal(gradients[name], alone[name]) for name in alone)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            "ranks",
            "of 3 ranks from mpirun. On 4 rank(s), --tp-size × --pp-size can be 1 × 1, 1 × 2, 2 × 1, 2 × 2",
        ),
        ("heads", "does not divide the model's 6 heads. On 4 rank(s)"),
        ("layers", "at most 3 pipeline stage(s), not 4. On 4 rank(s)"),
        ("slices", "that divides the 6 heads, not 4"),
        ("exact", "needs --slices"),
        ("features", "its 12 features must divide into 8 slices"),
        ("nothing", "all of it stays replicated"),
        ("no outputs", "a pipeline's earlier stages"),
        ("examples", "passed different examples"),
    ],
)
def test_what_does_not_fit_is_named(out, case, message):
    assert message in out[0]["refusals"][case]


def test_stages_are_balanced_by_work_and_not_by_weights():
    model = models.resnet((16, 16, 3), 10, depth=14)
    model.prepare(np.float32)
    stages = place(model, Slicing(1), range(3), 0, example=np.zeros((1, 16, 16, 3))).describe()["stages"]
    assert [stage["layers"][0] for stage in stages] == ["conv", "block3", "block5"]
