"""`--record`, what `compare` and `report` make of it, and the command `minitrain check`."""

import json
from pathlib import Path

import numpy as np
import pytest

from minitrain import Settings, Trainer, nn
from minitrain.cli.main import main
from minitrain.course.catalogue import find_assignment
from minitrain.course.output import write_folder
from minitrain.course.starter import starter_files
from minitrain.recording.entries import read_recording

DATA = np.random.default_rng(0).normal(size=(32, 4)), np.arange(32) % 3


class Late(nn.ReLU):
    """Its dx is doubled in step 2."""

    def forward(self, x, context):
        y, cache = super().forward(x, context)
        return y, (cache, context.step)

    def backward(self, dy, cache):
        return super().backward(dy, cache[0]) * (1 + (cache[1] == 2))


def trained(out, activation=nn.ReLU, resume=False, **changed):
    model = nn.Sequential(a=nn.Linear(4, 8), **{"<act>": activation()}, b=nn.Linear(8, 3))
    settings = {"batch_size": 8, "micro_batch_size": 4, "exact": True, "record": 3} | changed
    trainer = Trainer(model, DATA, DATA, Settings(**settings))
    summary = trainer.fit(out, overwrite=not resume, resume=resume)
    assert not any("forward" in vars(layer) for layer in model.named_layers().values())
    return summary["weights_sha256"]


def steps_recorded(folder):
    return [json.loads(line)["step"] for line in Path(folder, "fingerprints.jsonl").read_text().splitlines()]


def test_recording_changes_no_bit_and_follows_the_run_folder():
    recorded = trained("run")
    assert steps_recorded("run") == [1, 2, 3]
    assert trained("run", record=0) == recorded and not Path("run/fingerprints.jsonl").exists()
    trained("run", steps=2, record=1)
    assert trained("run", resume=True, record=1) == recorded and steps_recorded("run") == [1, 3]


class Skipping(nn.Chain):
    def __init__(self):
        self.skip = nn.Residual(nn.Linear(8, 8))


def test_a_chain_has_the_same_layers_recorded_in_16_bits():
    layers = {}
    for precision in ("fp32", "bf16"):
        trained(precision, lambda: nn.Residual(Skipping()), precision=precision, steps=1)
        layers[precision] = {entry.key.layer for entry in read_recording(Path(precision)).entries}
    assert "<act>.branch.skip" in layers["fp32"] and layers["bf16"] == layers["fp32"]


def test_compare_and_report_name_the_first_difference(capsys):
    trained("a")
    trained("same", stage="ddp", recompute=True)
    trained("cut", exact=False, micro_batch_size=8, optimizer="adam")
    trained("late", Late)
    capsys.readouterr()
    assert main(["compare", "a", "same", "cut"]) == 0
    assert capsys.readouterr().out.count("fingerprints agree") == 2
    assert main(["compare", "a", "late"]) == 1
    said = capsys.readouterr().out
    assert "part in step 2" in said and "dx that <act> returns" in said and "exactly 2 times" in said
    assert main(["report", "a", "late"]) == 0
    page = Path("report.html").read_text()
    assert "dx that &lt;act&gt; returns" in page and "<act>" not in page and page.count('class="first"') == 1


@pytest.mark.parametrize(
    "damage", ['{"step": 1}\n', '{"step": 1, "tensors": [[1]], "collectives": []}\n', "x\n"]
)
def test_a_damaged_recording_is_named(damage, capsys):
    trained("a", steps=1)
    Path("a/fingerprints.jsonl").write_text(damage)
    assert main(["compare", "a", "a"]) == 2
    assert "fingerprints.jsonl is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--ranks 0", "--out runs/a", "--stage zero4"])
def test_bad_flags_are_refused(flags, capsys):
    assert main(["check", *flags.split()]) == 2
    assert flags.split()[0] in capsys.readouterr().err


@pytest.mark.slow
def test_the_check_takes_a_students_edited_starter(monkeypatch, capsys):
    write_folder(Path("starter"), starter_files(find_assignment("zero"), solved=True))
    monkeypatch.chdir("starter")
    assert main(["check", "--stage", "zero2"]) == 0
    assert main(["check", "--ranks", "3", "--tp-size", "2"]) == 2
    source = Path("minitrain/parallel/zero2.py")
    source.write_text(source.read_text().replace("accumulate=True", "accumulate=False"))
    capsys.readouterr()
    assert main(["check", "--stage", "zero2"]) == 1
    assert "the summed gradient of" in capsys.readouterr().out
