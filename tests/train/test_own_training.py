"""The Trainer with a schedule, callbacks, metrics, an optimiser and starting weights of one's own."""

import math
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from minitrain import Callback, Metric, Settings, Trainer, nn, optim
from minitrain.errors import RunError, UsageError
from minitrain.runs.folder import read_json, read_records
from tests.jobs import run_job
from tests.ranks import on_ranks

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((40, 4)), RNG.integers(0, 3, 40)


def trainer(train=(X, Y), options=None, **settings):
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm(5), nn.Linear(5, 3))
    return Trainer(model, train, (X, Y), Settings(**{"batch_size": 8} | settings), **options or {})


def logged(name, key):
    return [record[key] for record in read_records(Path(f"run/{name}.jsonl"))]


def squared_error(outputs, targets):
    return (outputs**2).sum(axis=1), 2 * outputs


def test_the_rate_warms_up_and_then_falls_to_its_floor_over_the_train_steps():
    trainer(schedule="cosine", lr=1.0, min_lr=0.1, warmup_steps=3, train_steps=7, evaluate_every=3).fit("run")
    falling = [0.1 + 0.45 * (1 + math.cos(math.pi * t / 4)) for t in range(4)]
    assert logged("metrics", "lr") == pytest.approx([0.25, 0.5, 0.75, *falling])
    assert logged("evaluations", "step") == [3, 6, 7]


def test_a_schedule_of_ones_own_is_used_and_recorded():
    def inverse(updates):
        return 1 / (updates + 1)

    trainer(options={"schedule": inverse}, steps=2).fit("run")
    trainer(options={"schedule": inverse}, steps=4).fit("run", resume=True)
    assert logged("metrics", "lr") == [1, 1 / 2, 1 / 3, 1 / 4]
    assert read_json(Path("run/config.json"))["schedule"] == "inverse"


def test_the_betas_reach_adam():
    named, own = (
        trainer(beta1=0.5, beta2=0.7),
        trainer(options={"optimizer": optim.Adam(beta1=0.5, beta2=0.7)}),
    )
    hashes = [(each.step(), each.step(), each.weights_sha256())[2] for each in (named, own, trainer())]
    assert hashes[0] == hashes[1] != hashes[2]


def stopped_by_one_rank(world):
    class Stop(Callback):
        def after_evaluation(self, trainer, record):
            if record["step"] == 4:
                trainer.stop()

    return trainer(options={"callbacks": [Stop()] * world.rank}, epochs=3, evaluate_every=2, trace=True).fit(
        "run"
    )["steps"]


def test_a_callback_on_one_rank_stops_all():
    assert on_ranks(2, stopped_by_one_rank) == [4, 4]


def test_weights_that_a_callback_puts_back_are_those_saved_and_scored():
    class Restore(Callback):
        def after_evaluation(self, trainer, record):
            if record["step"] == 1:
                self.best, self.hash, self.loss = trainer.weights(), trainer.weights_sha256(), record["loss"]
            else:
                trainer.load_weights(self.best)
                trainer.stop()

    summary = trainer(options={"callbacks": [restore := Restore()]}, evaluate_every=1).fit("run")
    assert (summary["weights_sha256"], summary["test_loss"]) == (restore.hash, restore.loss)
    assert trainer(init_from="run").weights_sha256() == restore.hash


def test_an_evaluation_is_never_ahead_of_the_checkpoint():
    class Crash(Callback):
        def after_evaluation(self, trainer, record):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        trainer(options={"callbacks": [Crash()]}, evaluate_every=2).fit("run")
    assert trainer().fit("run", resume=True)["weights_sha256"] == trainer().fit("unbroken")["weights_sha256"]


def test_a_callback_with_a_misspelt_method_is_refused():
    class Stop(Callback):
        def after_evaluate(self, trainer, record):
            trainer.stop()

    with pytest.raises(UsageError, match="Stop has none of a callback's methods"):
        trainer(options={"callbacks": [Stop()]})


def test_named_metrics_have_a_direction(capsys):
    def error(outputs, targets):
        return outputs.argmax(axis=1) != targets

    metrics = {"error": Metric(error, lower_is_better=True), "label": lambda outputs, targets: targets}
    summary = trainer(options={"metrics": metrics}, lr=0.05, evaluate_every=1).fit("run")
    errors = logged("evaluations", "error")
    assert summary["best_test_error"] == min(errors) < max(errors)
    assert summary["best_test_accuracy"] == pytest.approx(1 - min(errors))
    assert summary["test_label"] == pytest.approx(Y.mean())
    assert f"Test error: {errors[-1]:.4f}" in capsys.readouterr().out


def test_evaluation_takes_as_many_at_a_time_as_asked():
    sizes = []
    trainer(options={"metric": lambda o, t: (sizes.append(len(o)), t)[1]}, eval_batch_size=17).evaluate()
    assert sizes == [17, 17, 6]


def test_a_loop_of_steps_saves_and_goes_on():
    first, second = trainer(), trainer(stage="ddp")
    first.step()
    first.save("state.h5")
    second.load("state.h5")
    assert first.step() == second.step() and first.weights_sha256() == second.weights_sha256()
    with pytest.raises(UsageError, match=r"--lr is 0\.001"):
        trainer(lr=0.5).load("state.h5")


def test_a_run_starts_from_anothers_weights_and_resumes_without_them():
    common = "-m", "minitrain.zero3", "--data", "mnist-sample", "--test-samples", 10
    for flags in (
        ("--hidden", 4, "--train-steps", 2, "--out", "first"),
        ("--hidden", 4, "--train-steps", 3, "--init-from", "first", "--steps", 0, "--out", "second"),
    ):
        assert run_job(2, [*common, *flags]).returncode == 0
    first, second = (read_json(Path(name, "summary.json"))["weights_sha256"] for name in ("first", "second"))
    assert first == second
    refused = run_job(1, [*common, "--hidden", 5, "--init-from", "first"])
    assert refused.returncode == 2 and "fc1.weight is (784, 5) in the model, but (784, 4)" in refused.stderr
    shutil.rmtree("first")
    assert run_job(1, ["-m", "minitrain.ddp", "--resume", "second"]).returncode == 0
    assert read_json(Path("second/summary.json"))["steps"] == 3
    assert read_json(Path("second/config.json"))["init_from"] == "first"


def test_inputs_without_labels_need_a_loss_of_ones_own():
    with pytest.raises(UsageError, match="cross_entropy needs labels"):
        trainer(X)
    with pytest.raises(UsageError, match="cross_entropy needs labels"):
        trainer().evaluate(X)
    record = trainer(X, {"loss": squared_error}).step()
    assert record["loss"] > 0 and math.isnan(record["accuracy"])


@pytest.mark.parametrize(
    ("train", "collate", "factor"),
    [
        ((X, Y), lambda pairs: (2 * np.array([x for x, _ in pairs]), np.array([y for _, y in pairs])), 2),
        ([{"x": x} for x in X], lambda records: (np.array([r["x"] for r in records]), np.zeros(1)), 1),
        (X, lambda rows: (3 * np.array(rows), np.zeros(len(rows), int)), 3),
    ],
)
def test_an_array_is_predicted_whatever_the_collate_function_expects(train, collate, factor):
    assert np.array_equal(trainer(train, {"collate": collate}).predict(X), trainer().predict(factor * X))


def test_an_optimiser_of_ones_own_is_recorded_and_checked(capsys):
    trainer(options={"optimizer": optim.SGD(0.9)}, steps=1).fit("run")
    config = read_json(Path("run/config.json"))
    assert (config["optimizer"], config["optimizer_details"]["momentum"]) == ("sgd", 0.9)
    assert "optimizer SGD(momentum=0.9" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"its momentum is 0\.9 in run, but 0\.5 now"):
        trainer(options={"optimizer": optim.SGD(0.5)}).fit("run", resume=True)
    assert trainer(options={"optimizer": optim.SGD(0.9)}).fit("run", resume=True)["steps"] == 5


def test_it_is_said_which_decay_applies():
    with pytest.warns(UserWarning, match="decay twice"):
        trainer(options={"optimizer": optim.AdamW(0.1)}, weight_decay=0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name, own in {"adamw": optim.AdamW(0.1), "muon": optim.Muon(0.1)}.items():
            trainer(options={"optimizer": own}, optimizer=name, weight_decay=0.1)
    with pytest.raises(UsageError, match="has no effect"):
        trainer(options={"optimizer": optim.Adam()}, optimizer="adamw", weight_decay=0.5)


def test_numpys_numbers_are_pythons():
    plain, numpys = trainer(lr=0.02), trainer(lr=np.float64(0.02), batch_size=np.int64(8), exact=np.False_)
    assert plain.fit("plain")["weights_sha256"] == numpys.fit("numpy")["weights_sha256"]
    for name in ("batch_size", "lr", "seed"):
        with pytest.raises(UsageError, match="not None"):
            Settings(**{name: None})


def test_weights_that_are_not_finite_never_replace_a_good_checkpoint():
    with pytest.raises(RunError, match="not finite after step 3, so nothing was saved"):
        trainer(options={"schedule": lambda t: 1e300 if t == 2 else 0.01}, checkpoint_every=1).fit("run")
    survivor = trainer()
    survivor.load("run")
    assert survivor.engine.position.step == 2
    assert all(np.isfinite(tensor).all() for tensor in survivor.weights().values())
