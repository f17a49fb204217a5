"""Other frameworks' logs: reading them, and lining them up with a run."""

import gzip
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from minitrain import Settings, Trainer, nn
from minitrain.compare.curves import read_curve
from minitrain.errors import UsageError
from tests.compare.test_compare import compare

LOSSES = 2 / np.arange(1, 13) + np.random.default_rng(0).random(12) / 10


def by_step(curve):
    return dict(zip(curve.numbers.tolist(), curve.losses.tolist(), strict=True))


def read(content, column=None, step_column=None):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_curve(Path("log"), column, step_column=step_column)


@pytest.mark.parametrize(
    "content",
    [
        "step,loss\n1,2.5\n2,0.125\n",
        "step,loss\n0,2.5\n1,0.125",
        "1,2.5\n2,1.25e-1\n",
        "2.5\n0.125\n",
        "loss\n2.5\n0.125\n",
        "\ufeffsep=;\r\nLoss by step\r\n\r\nStep;Train Loss;\r\n1;2,5;\r\n;;\r\n2;0,125;\r\n",
        "step\tloss\r\n2\t0.125\r\n1\t2.5\r\n".encode("utf-16"),
        'step,loss\n1.0,"2,5"\nstep,loss\n2.0,"0,125"\n',
        "# my run\nstep   loss\n   1    2.5\n   2  0.125\n",
        "Wall time,Step,Value\n1700000000.5,1,2.5\n1700000001.5,2,0.125\n",
        '"Step","run - loss","run - loss__MIN","run - loss__MAX"\n"1","2.5","1","3"\n"2","0.125","0","1"\n',
        "epoch,step,train_loss,val_loss\n0,0,2.5,\n0,0,,9\n0,1,0.125,\n",
        ",step,global_step,loss,loss_scale\n0,7,1,2.5,8\n1,7,2,0.125,8\n",
        "step,loss\n1,\"tensor(2.5, device='cpu')\"\n2,np.float32(0.125)\n",
        '{"step": 1, "loss": 2.5}\n{"step": 1, "eval_loss": 9}\n\n{"step": "2", "loss": "0.125"}',
        '```json\n// mine\n{"Step": 1, "Loss": 2.5}\n{"Step": 2, "Loss": 0.125}\n```',
        '[\n {"iteration": 0, "train/loss": 2.5},\n {"iteration": 1, "train/loss": 0.125}\n]\n',
        "0\n2.5\n0.125\n",
        ",0\n0,2.5\n1,0.125\n",
        ",0,1\n0,1,2.5\n1,2,0.125\n",
        "# step,loss,accuracy\n0.0e+00,2.5e+00,5e-01\n1.0e+00,1.25e-01,5e-01\n",
        "# loss step\n2.5 1\n0.125 2\n",
        "Wall time,Step,Value\n5,0,2.5\n6,1,9\n7,2,9\n8,1,0.125\n",
        "1700000000000 2.5 0\n1700000000900 0.125 1\n",
        "run_id,key,value,step,timestamp\na,loss,2.5,0,5\na,lr,1,0,5\na,loss,0.125,1,6\n",
        '"Step","9-epoch test - loss","9-epoch test - loss__MIN"\n"0","2.5","1"\n"1","0.125","0"\n',
        "# step,loss,\n1,2.5,\n2,0.125,\n",
        "run,lr,0.1\nstep,loss\n1,2.5\n2,0.125\n",
        "_step,iter,train/loss\n0,0,2.5\n1,1,0.125\n",
        '{"current_steps": 2, "total_steps": 9, "loss": 0.125, "epoch": 0.2}\n{"current_steps": 1, "loss": 2.5}',
        "iter_num,loss\n2,0.125\n1,2.5\n",
        '{"step": 1, "train": {"loss": 2.5}}\n{"step": 2, "train": {"loss": 0.125}}',
        "step loss\n1 2,5\n2 0,125\n",
        "[2.5, 0.125]",
        "[[1, 2.5], [2, 0.125]]",
        "[[1700000000.5, 1, 2.5], [1700000001.5, 2, 0.125]]",
        '{"name": "mine", "train_loss": [2.5, 0.125], "val_loss": [9]}',
        '{"step": {"0": 1, "1": 2}, "loss": {"0": 2.5, "1": 0.125}}',
        '{"log_history": [{"step": 1, "loss": 2.5}, {"step": 2, "loss": 0.125}, {"step": 2, "train_loss": 9}]}',
    ],
)
def test_logs_as_tools_and_people_write_them(content):
    assert by_step(read(content)) == {1: 2.5, 2: 0.125}


def test_assumptions_are_said_and_a_column_can_be_named():
    assert "count from 0" in read("step,loss\n0,1\n").notes[0]
    assert by_step(read('step,loss\n"1,000",1\n')) == {1000: 1}
    assert by_step(read("step,g_loss,d_loss\n1,2,3\n", "d_loss")) == {1: 3}
    assert by_step(read("step,loss,nll\n1,2,3\n", "NLL")) == {1: 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no log of losses"),
        (b"\x89PNG\r\n\x00\x01\xff", "no log of losses"),
        ("step,loss\n", "no log of losses"),
        ("step,g_loss,d_loss\n1,2,3\n", "--column"),
        ("step,val_loss\n1,2\n", "--column"),
        ("step,loss,loss\n1,2,3\n", "two columns"),
        ("epoch,loss\n1,2\n1,3\n", "epoch 1 comes twice"),
        ('0\n2.5\n""\n2.4\n', "line 3 has no loss"),
        ("2.5\n#DIV/0!\n2.4\n", "line 2: the loss '#DIV/0!'"),
        ("0,1\n1,2.5\n", "may be pandas' header"),
        ("1,2.5,0.9\n2,2.4,0.9\n", "3 values and no names"),
        ("# epoch,error\n1,2.5\n", "--column"),
        ("Wall time,Step,Value\n1,0,2\n2,1,1\n3,0,2\n", "step 0 comes twice"),
        ('{"step": [1, 2, 3], "loss": [2.5]}', "too short"),
        ("[12:00] step 1 loss 2.5\n[12:01] step 2 loss 2.4\n", "--pattern"),
        ("step,loss\n1,2\n1,3\n", "line 3: step 1 comes twice"),
        ("step,loss\n1,2,5\n", "line 2 has more cells"),
        ("step,loss\n1,high\n", "line 2: the loss 'high'"),
        ("step,loss\n1.5,2\n", "line 2: the step '1.5'"),
        ("step;loss\n999;2\n1.000;2\n", "line 3: the step '1.000'"),
        ('{"step": 1, "loss": 2}\n{"step": 2, "lo', "line 2"),
        ('{"step": 1, "loss": 2}\n7\n', "line 2 must be an object"),
        (
            "_step,iter,loss\n0,0,2\n1,5,1\n",
            "which of '_step', 'iter' is the step; name it with --step-column",
        ),
        ("Step,a - iteration,a - loss\n0,0,2\n1,5,1\n", "--step-column"),
        ("step,loss\n1,2\n,3\n", "line 3 has a loss, but no step"),
        ('{"lm loss": {"first": 1, "values": {"1": 2.5}}}', "nested, as under 'lm loss' and then 'values'"),
        ('{"step": 1, "loss": [2]}\n', "not a number"),
    ],
)
def test_an_unclear_log_is_refused(content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "losses"),
    [
        ("step,loss\n1,2\n2,\n3,\n", {1: 2, 2: np.nan, 3: np.nan}),
        ("step,loss,lr,val_loss\n1,2,1,\n2,,1,\n2,,,5\n", {1: 2, 2: np.nan}),
        ("step,loss,grad_norm\n1,2,1\n2,,\n", {1: 2, 2: np.nan}),
        ("step,loss\n1,2\n2,\n3,1\n4,1\n5,\n", {1: 2, 3: 1, 4: 1, 5: np.nan}),
        ("step,loss,val_loss\n1,2,\n2,,5\n,,\n", {1: 2}),
        ("step,loss,lr\n1,,1\n2,2,1\n3,,1\n", {2: 2}),
    ],
)
def test_a_diverged_runs_blanks_are_told_from_rows_that_never_had_a_loss(content, losses):
    np.testing.assert_equal(by_step(read(content)), losses)


def test_the_epoch_is_not_a_column_that_only_mentions_it():
    assert by_step(read("epoch_seconds,epoch,loss\n31,1,2\n30,2,1\n")) == {1: 2, 2: 1}
    assert read("epoch_seconds,epoch_num,loss\n31,1,2\n30,2,1\n").unit == "epoch"
    assert by_step(read("epoch_time,loss\n31,2\n30,1\n")) == {1: 2, 2: 1}


def write(name, header, numbers, losses):
    Path(name).write_text(
        "\n".join([header, *(f"{n},{loss}" for n, loss in zip(numbers, losses, strict=True))])
    )


@pytest.fixture
def against(capsys):
    write("ours.csv", "step,loss", range(1, 13), LOSSES)
    return lambda *arguments: compare(capsys, "ours.csv", *arguments)


def test_a_column_that_no_log_has_is_refused(against):
    write("theirs.csv", "step,nll", range(1, 13), LOSSES)
    assert against("theirs.csv", "--column", "nll")[0] == 0
    status, printed = against("ours.csv", "--column", "val_loss")
    assert status == 2 and "no log here has a column 'val_loss'" in printed


def test_the_step_is_the_column_that_is_named(against):
    rows = [f"{call},{3 * call},{loss}" for call, loss in enumerate(LOSSES[::3])]
    Path("calls.csv").write_text("\n".join(["_step,iter,loss", *rows]))
    status, printed = against("calls.csv", "--step-column", "iter")
    assert status == 0 and "the 4 steps in common" in printed
    assert against("calls.csv", "--step-column", "_step")[0] == 1
    assert "no log here has a column 'tick'" in against("ours.csv", "--step-column", "tick")[1]
    assert by_step(read("tick,loss\n7,2\n", step_column="tick")) == {7: 2}


def test_a_count_of_the_loggers_calls_is_not_taken_for_the_step(against):
    write("calls.csv", "_step,loss", range(4), LOSSES[::3])
    assert "they part" not in against("calls.csv")[1]
    write("calls.csv", "_step,loss", range(12), LOSSES)
    assert against("calls.csv")[0] == 0


@pytest.mark.parametrize("column", [None, "train/loss", "train_loss"])
@pytest.mark.parametrize(
    "content",
    [
        '{"log_history": [{"step": 1, "loss": 3}, {"step": 2, "loss": 1}, {"step": 2, "train_loss": 2}]}',
        "step,loss,train_loss\n1,3,\n2,1,\n2,,2\n",
        "step,train/loss,train/train_loss\n1,3,\n1,,3\n2,1,\n2,,2\n",
    ],
)
def test_the_mean_that_closes_a_run_is_not_its_curve(content, column):
    assert by_step(read(content, column)) == {1: 3, 2: 1}


def test_events_as_hugging_faces_trainer_writes_them(against):
    from tensorboardX import SummaryWriter

    with SummaryWriter("board") as writer:
        for step, loss in enumerate(LOSSES, 1):
            writer.add_scalar("train/loss", loss, step)
            writer.add_scalar("train/epoch", step / 12, step)
            writer.add_scalar("train/global_step", step, step)
        writer.add_scalar("train/train_loss", LOSSES.mean(), 12)
    status, printed = against("board")
    assert status == 0 and "over 12 steps" in printed


@pytest.mark.parametrize("odd", ["9000,0.5", '"9000","0,5"', "# resumed\n\nstep,loss\n9000,0.5"])
def test_a_long_log_is_read_the_same_across_batches(odd):
    lines = ["step,loss", *(odd if step == 9000 else f"{step},0.5" for step in range(1, 13001))]
    assert by_step(read("\n".join(lines))) == dict.fromkeys(range(1, 13001), 0.5)
    for bad in (5000, 13000):
        text = "\n".join([*lines[:bad], f"{bad},1e", *lines[bad + 1 :]])
        line = text.splitlines().index(f"{bad},1e") + 1
        with pytest.raises(UsageError, match=f"line {line}: the loss '1e'"):
            read(text)


@pytest.mark.slow
def test_a_long_log_takes_little_memory(capsys):
    write("long.csv", "step,loss", range(50_000), np.linspace(3, 1, 50_000))
    assert compare(capsys, "long.csv", "long.csv")[0] == 0  # This also imports all that is needed.
    tracemalloc.start()
    compare(capsys, "long.csv", "long.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * 50_000


def test_numpy_and_packed_files(against):
    np.save("list.npy", LOSSES.astype(np.float32))
    np.save("pairs.npy", np.column_stack([np.arange(12), LOSSES]))
    np.savez("named.npz", loss=LOSSES, val_loss=LOSSES[:2])
    Path("log.csv.gz").write_bytes(gzip.compress(Path("ours.csv").read_bytes()))
    status, printed = against("list.npy", "pairs.npy", "named.npz", "log.csv.gz")
    assert status == 0 and printed.count("over 12 steps") == 4
    np.save("objects.npy", np.array([{}]))
    Path("log.csv.gz").write_bytes(Path("log.csv.gz").read_bytes()[:30])
    assert against("objects.npy")[0] == against("log.csv.gz")[0] == 2


def test_tensorboard_files_and_a_folder_with_a_resumed_run(against):
    from tensorboardX import SummaryWriter

    for suffix, steps, error in (("a", range(8), 1), ("b", range(5, 12), 0)):
        with SummaryWriter("board", filename_suffix=suffix) as writer:
            writer.add_text("notes", "mine")
            for step in steps:
                writer.add_scalar("Loss/train", LOSSES[step] + error * (step >= 5), step)
                writer.add_scalar("Loss/test", 9, step)
    status, printed = against("board")
    assert status == 0 and "over 12 steps" in printed and "resumed at its step 5" in printed
    assert "they part at step 6" in against(str(min(Path("board").iterdir())))[1]


@pytest.mark.parametrize("line", ["step {:4} | loss: {:.7f} | lr 1e-3", "{} train {:.7f}\n0 val 9"])
def test_printed_lines_are_read_by_a_pattern_that_the_refusal_shows(line, against):
    Path("out.txt").write_text("\n".join(line.format(*pair) for pair in enumerate(LOSSES)))
    status, printed = against("out.txt")
    assert status == 2
    answers = [against("out.txt", "--pattern", shown) for shown in re.findall("--pattern '(.*?)'", printed)]
    assert sorted(status for status, _ in answers) == [0, 2]
    assert "over 12 steps" in min(answers)[1] and "no line matches" in max(answers)[1]
    assert "not a regular expression" in against("out.txt", "--pattern", "(")[1]
    assert "a group named loss" in against("out.txt", "--pattern", "loss")[1]


@pytest.mark.parametrize("first", [0, 1])
def test_a_log_of_every_fourth_step_may_count_from_either(first, against):
    numbers = np.arange(3, 12, 4) + first
    write("few.csv", "step,loss", numbers, LOSSES[3::4])
    status, printed = against("few.csv")
    assert status == 0 and f"if few.csv counts steps from {first}" in printed
    assert against("few.csv", "--first-step", str(first))[0] == 0
    assert against("few.csv", "--first-step", str(1 - first))[0] == 1
    write("few.csv", "step,loss", numbers, LOSSES[3::4] * 1.01)
    status, printed = against("few.csv")
    assert (
        status == 1
        and "they part" not in printed
        and f"at step 4, if few.csv counts steps from {first}" in printed
    )
    write("few.csv", "step,loss", numbers, LOSSES[3::4] * [1, 1, 2])
    assert "they part at step 12" in against("few.csv")[1]


def test_a_list_of_some_steps_is_not_said_to_part(against):
    Path("some.json").write_text(json.dumps(LOSSES[::5].tolist()))
    status, printed = against("some.json")
    assert status == 1 and "they part" not in printed


def test_means_since_the_last_row_and_few_decimals(against):
    means = LOSSES.reshape(3, 4).mean(axis=1)
    write("means.csv", "step,loss", (4, 8, 12), means)
    status, printed = against("means.csv")
    assert status == 0 and "is the mean since the one before" in printed
    write("lightning.csv", "step,train_loss_epoch", (3, 7, 11), means)
    assert against("lightning.csv")[0] == 0
    write("means.csv", "step,loss", (4, 8, 12), means.round(4))
    status, printed = against("means.csv")
    assert status == 1 and "equal only to the 4 decimals" in printed


@pytest.mark.parametrize(
    ("header", "first"), [("epoch,loss", 0), ("# epoch,loss", 1), ("step,epoch_loss", 0)]
)
def test_epochs_are_compared_with_epoch_means(header, first, against, capsys):
    write("epochs.csv", header, range(first, first + 3), LOSSES.reshape(3, 4).mean(axis=1))
    status, printed = against("epochs.csv", "--plot", "plot.png")
    assert status == 0 and "3 epoch means, if an epoch is 4 steps" in printed
    assert compare(capsys, "epochs.csv", "ours.csv")[0] == 0
    write("epochs.csv", header, range(first, first + 3), LOSSES[:3])
    status, printed = against("epochs.csv")
    assert status == 2 and "--steps-per-epoch" in printed
    status, printed = against("epochs.csv", "--steps-per-epoch", "4")
    assert status == 1 and "they part at epoch 1" in printed


@pytest.mark.parametrize("weights", [[4, 4, 2], [1, 1, 1]])
def test_a_run_knows_its_epochs_and_its_short_last_batch(weights, capsys):
    x = np.random.default_rng(0).standard_normal((10, 3))
    Trainer(nn.Linear(3, 2), (x, np.arange(10) % 2), settings=Settings(batch_size=4, epochs=3, steps=7)).fit(
        "run"
    )
    losses = np.reshape([*read_curve(Path("run")).losses, 0, 0], (3, 3))
    write("keras.csv", "epoch,loss", range(3), np.average(losses, axis=1, weights=weights))
    status, printed = compare(capsys, "run", "keras.csv")
    assert status == 0 and "2 epoch means" in printed
