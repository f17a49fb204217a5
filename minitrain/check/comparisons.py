"""The runs that a check makes. Each pair differs in one thing, which must not change the result.

Only the first pair can have equal bits. The others add in different orders, so they run in float64, where rounding
is many orders of magnitude below any real fault.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from minitrain import nn
from minitrain.check.differences import added_up, paired, without
from minitrain.check.findings import Findings, findings
from minitrain.comm import Communicator
from minitrain.comm.shared_errors import on_first_rank
from minitrain.engine.scores import LOG_NAMES
from minitrain.errors import UsageError
from minitrain.nn.experts import mixtures_in
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.layer import members
from minitrain.nn.parameter import RunningAverage
from minitrain.recording.entries import Recording
from minitrain.recording.recorder import Recorder
from minitrain.train.batch_statistics import has_batch_statistics, leaves_one_alone
from minitrain.train.settings import Settings
from minitrain.train.trainer import Trainer
from minitrain.validation import flag

STEPS = 3
_SAME_CODE = 1e-8  # The tolerance where only the order of the ranks' sums differs.
_OTHER_CUT = 1e-6  # Where a layer's own sums differ too. It may well do some of them in float32.
_FLOAT64: dict[str, Any] = {"precision": "fp64", "loss_scale": None}
_ONE_PROCESS: dict[str, Any] = {
    **dict.fromkeys(("tp_size", "pp_size", "cp_size", "ep_size"), 1),
    **{"stage": "ddp", "pipeline": "1f1b", "virtual_stages": None, "collectives": "ordered"},
    **{"exact": True, "overlap": False, "recompute": False},
}

MakeTrainer = Callable[[nn.Layer, Settings, Communicator], Trainer]


@dataclass(frozen=True)
class Comparison:
    title: str
    findings: Findings | None = None
    left_out: str = ""  # Why there are no findings.

    @property
    def fails(self) -> bool:
        return self.findings is not None and self.findings.first is not None

    def __str__(self) -> str:
        if (found := self.findings) is None:
            return f"skipped  {self.title}: {self.left_out}"
        if self.fails:
            return f"DIFFER   {self.title}\n\n{found}"
        how = f"within {found.largest_error:.0e}" if found.largest_error else "bit for bit"
        calls = f" and {found.collectives:,} collective calls" * bool(found.collectives)
        return f"agree    {self.title}: {len(found.pairs):,} fingerprints{calls}, {how}"


class Check:
    """Every method is collective. `make_trainer` gets a fresh copy of `model` for each run.

    `comm` is the whole job, with ordered collectives.
    """

    def __init__(
        self,
        make_trainer: MakeTrainer,
        model: nn.Layer,
        settings: Settings,
        examples: int,
        comm: Communicator,
        exact: bool,
    ) -> None:
        self._make_trainer, self._model, self._examples, self._comm = make_trainer, model, examples, comm
        # Asked for. It is not in `settings`, which would then need all sizes to be given.
        self._exact = exact
        self._given_comm = comm
        if settings.collectives != "ordered":
            self._given_comm = Communicator(settings.collectives, timeout=settings.timeout)
        self._alone = comm.split(comm.rank)
        self.steps = STEPS if settings.steps is None else settings.steps
        if not self.steps:
            raise UsageError("a check needs at least one step")
        # The defaults that depend on the number of ranks must be the same in all runs.
        self.settings = replace(
            settings,
            micro_batch_size=settings.micro_batch_size or self._micro_batch_size(settings),
            slices=settings.slice_count,
            context_blocks=settings.block_count,
        )
        self._references: dict[tuple[Settings, int], Recording] = {}

    @property
    def choices(self) -> str:
        """The flags that make a training run cut its work as the check does."""
        sizes = {name: getattr(self.settings, name) for name in ("slices", "context_blocks")}
        cuts = "".join(f" {flag(name)} {size}" for name, size in sizes.items() if size > 1)
        return f"--micro-batch-size {self.settings.micro_batch_size}{cuts}"

    def comparisons(self) -> Iterator[Comparison]:
        yield from self.of_mesh(self.settings.stage)
        yield from self.of_cuts()

    def of_mesh(self, stage: str) -> Iterator[Comparison]:
        """The mesh against one process. Without `exact`, DDP and ZeRO-1 run other code, so that is tried too."""
        given = replace(self.settings, stage=stage)
        title = f"{stage} on {self._comm.size} rank{'s' * (self._comm.size > 1)} and one process"
        try:
            collectives = given.collectives if self._exact else "ordered"
            trainer = self._trainer(replace(given, exact=True, collectives=collectives), self._comm)
        except UsageError as refusal:
            if self._exact:
                raise
            self._trainer(given, self._given_comm)  # It raises if the fault is not with `exact`.
            yield Comparison(f"{title}, with --exact", left_out=str(refusal))
        else:
            ours = _recorded(trainer, self.steps)
            found = self._while_others_wait(lambda: findings(ours, self._reference(given)))
            yield Comparison(f"{title}, with --exact", found)
        if not self._exact:
            wide = replace(given, **_FLOAT64)
            # Without `exact`, a rank's gradient buffer may hold its earlier micro-batches too.
            loose = without(_recorded(self._trainer(wide, self._given_comm), self.steps), "weight gradient")
            found = self._while_others_wait(lambda: findings(loose, self._reference(wide), _SAME_CODE))
            yield Comparison(f"{title}, without --exact, in float64", found)

    def of_cuts(self, across_micro_batches: bool = True) -> Iterator[Comparison]:
        """One process runs the same slices, blocks and micro-batches as the mesh, and so shares their faults."""
        cut = replace(self.settings, **_FLOAT64, **_ONE_PROCESS)
        plain = replace(cut, slices=1, context_blocks=1)
        if cut != plain:
            counts = {"slices": cut.slices, "context blocks": cut.context_blocks}
            cuts = " and ".join(f"{count} {name}" for name, count in counts.items() if count != 1)
            found = self._while_others_wait(
                lambda: _of_totals(self._reference(cut, 1), self._reference(plain, 1))
            )
            yield Comparison(f"one process with {cuts} and without, in float64", found)
        if across_micro_batches:
            yield self._while_others_wait(lambda: self._of_micro_batches(plain))

    def _of_micro_batches(self, settings: Settings) -> Comparison:
        """What rightly depends on the micro-batch is switched off: BatchNorm's statistics and the balance term."""
        size, batch = settings.micro_batch_on(1), min(settings.batch_size, self._examples)
        other = min(2 * size + 1, batch) if size < batch else -(-batch // 3)
        title = f"one process with micro-batches of {size} and of {other}, in float64"
        if batch == 1:
            return Comparison("other micro-batch sizes", left_out="the batch has only one example")
        model = copy.deepcopy(self._model)
        for name, layer in model.named_layers().items():
            if not is_built_in(layer) and any(isinstance(m, RunningAverage) for _, m in members(layer)):
                return Comparison(
                    title, left_out=f"layer {name or 'model'} keeps statistics of a micro-batch"
                )
        for buffer in model.named_buffers().values():
            buffer.frozen = True
        for mixture in mixtures_in(model):
            mixture.balance = 0.0
        recordings = []
        for each in (size, other):
            trainer = self._trainer(replace(settings, micro_batch_size=each), self._alone, model)
            records: list[dict[str, Any]] = []
            recordings.append(_recorded(trainer, 1, records))
            if terms := [n for n in records[0].keys() - {*LOG_NAMES, *trainer.metrics} if records[0][n]]:
                return Comparison(title, left_out=f"the loss term {min(terms)!r} is taken over a micro-batch")
        return Comparison(title, _of_totals(*recordings))

    def _micro_batch_size(self, settings: Settings) -> int:
        """Small enough that each replica has several micro-batches to add up, and large enough for BatchNorm."""
        actual = replace(settings, batch_size=max(min(settings.batch_size, self._examples), 1))
        size = actual.micro_batch_on(self._comm.size)
        sizes = itertools.count(size if settings.pp_size > 1 else -(-size // 2))
        if has_batch_statistics(self._model):
            return next(size for size in sizes if not leaves_one_alone(settings, self._examples, size))
        return next(sizes)

    def _while_others_wait(self, work: Callable[[], Any]) -> Any:
        with self._comm.without_deadline():
            return on_first_rank(self._comm, work)

    def _reference(self, settings: Settings, steps: int | None = None) -> Recording:
        settings, steps = replace(settings, **_ONE_PROCESS), steps or self.steps
        if (settings, steps) not in self._references:
            self._references[settings, steps] = _recorded(self._trainer(settings, self._alone), steps)
        return self._references[settings, steps]

    def _trainer(self, settings: Settings, comm: Communicator, model: nn.Layer | None = None) -> Trainer:
        return self._make_trainer(copy.deepcopy(model or self._model), settings, comm)


def _recorded(trainer: Trainer, steps: int, records: list[dict[str, Any]] | None = None) -> Recording:
    recorder, records = Recorder(trainer.engine), [] if records is None else records
    recorder.start()
    try:
        records += [trainer.step() for _ in range(steps)]
    finally:
        recorder.abandon()
    return recorder.stop()


def _of_totals(found: Recording, expected: Recording) -> Findings:
    """The loss and the summed gradients decide. Inside a layer of one's own, a tensor's axes may mean anything."""
    found, expected = added_up(found), added_up(expected)
    results = Recording([entry for entry in found.entries if entry.key.what in ("loss", "summed gradient")])
    differs = any(pair.differs for pair in paired(results, expected, _OTHER_CUT))
    return findings(found if differs else results, expected, _OTHER_CUT)
