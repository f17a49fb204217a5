"""From two recordings to the first difference, in words, and to how it spreads."""

from collections import defaultdict
from dataclasses import dataclass, field

from minitrain.check.deliveries import WrongDelivery, wrong_deliveries
from minitrain.check.differences import Pair, first_drift, paired
from minitrain.check.hints import listed, tensor_hints, value_hints
from minitrain.recording.entries import PASSES, Entry, Recording
from minitrain.recording.fingerprint import Fingerprint

PARTS_OF_A_STEP = tuple(dict.fromkeys(PASSES.values()))
_PHRASES = {
    "input": "the input of {layer}",
    "weights": "{tensor}, as layer {layer} reads it",
    "output": "the output of {layer}",
    "loss gradient": "the gradient that the loss hands to {layer}",
    "output gradient": "the gradient dy that reaches {layer}",
    "input gradient": "the gradient dx that {layer} returns",
    "weight gradient": "the gradient that {layer} computes for {tensor}",
    "summed gradient": "the summed gradient of {tensor}",
    "updated weights": "the updated {tensor}",
    "running average": "the running average {tensor}",
}


@dataclass(frozen=True)
class Difference:
    step: int
    during: str  # One of PARTS_OF_A_STEP, or "" for a message between two passes.
    place: str
    micro_batch: int | None
    ranks: list[int]
    error: float
    hints: tuple[str, ...]


@dataclass(frozen=True)
class Findings:
    pairs: list[Pair] = field(repr=False)
    collectives: int
    first: Difference | None
    drift: str

    @property
    def largest_error(self) -> float:
        return max((pair.error for pair in self.pairs), default=0.0)

    def facts(self) -> list[tuple[str, str]]:
        """About the first difference, each with its label."""
        if (first := self.first) is None:
            return []
        facts = [("step", str(first.step)), ("pass", first.during), ("in", first.place)]
        facts.append(("micro-batch", "" if first.micro_batch is None else str(first.micro_batch)))
        facts.append(("ranks", ", ".join(map(str, first.ranks))))
        facts.append(("relative error", f"about {first.error:.0e}"))
        facts += [("hint", hint) for hint in first.hints] + [("drift", self.drift)]
        return [(label, text) for label, text in facts if text]

    def __str__(self) -> str:
        cells: dict[tuple[int, str], list[Pair]] = defaultdict(list)
        for pair in self.pairs:
            cells[pair.key.step, PASSES[pair.key.what]].append(pair)
        rows = [("step", *PARTS_OF_A_STEP)]
        for step in sorted({step for step, _ in cells}):
            rows.append((str(step), *(_summary(cells[step, part]) for part in PARTS_OF_A_STEP)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        facts = [f"  {label:<16}{text}" for label, text in self.facts()]
        spreads = "How it spreads (fingerprints that differ, and the largest relative error):"
        return "\n".join(["The first difference:", *facts, "", spreads, *table])


def findings(found: Recording, expected: Recording, tolerance: float = 0.0) -> Findings:
    """A wrong collective is a cause whatever went into it, so it comes before the tensors of its step."""
    pairs = paired(found, expected, tolerance)
    pair = next((pair for pair in pairs if pair.differs), None)
    wrong = wrong_deliveries(found) or wrong_deliveries(expected)
    first = None
    if wrong and (pair is None or wrong[0].call.step <= pair.key.step):
        first = _of_collective(wrong)
    elif pair:
        first = _of_tensor(pair, pairs, found, expected)
    drift = _drift_text(first_drift(found) or first_drift(expected)) if first else ""
    return Findings(pairs, len(found.collectives), first, drift)


def _of_tensor(first: Pair, pairs: list[Pair], found: Recording, expected: Recording) -> Difference:
    key = first.key
    ranks = {rank for pair in pairs if pair.differs and pair.key[:6] == key[:6] for rank in pair.found.ranks}
    hints = tuple(tensor_hints(first, pairs, found, expected))
    layer = f"{key.layer} (use {key.use + 1})" if key.use else key.layer
    place = _PHRASES.get(key.what, f"the {key.what}").format(layer=layer, tensor=key.tensor)
    return Difference(key.step, PASSES[key.what], place, key.micro_batch, sorted(ranks), first.error, hints)


def _of_collective(wrong: list[WrongDelivery]) -> Difference:
    first, call = wrong[0], wrong[0].call
    right = sum(first.terms.values(), Fingerprint())
    if first.source is None:
        fault = "its result is not the sum of what the ranks gave"
        guesses = {f"it is the term of rank {rank} alone": term for rank, term in first.terms.items()}
        for rank, term in first.terms.items():
            guesses[f"it lacks the term of rank {rank}"] = right + term.times(-1)
    else:
        fault = f"what rank {call.rank} got from rank {first.source} is not what that rank gave"
        guesses = {}
    place = f"the collective {call.name} of the {call.group} group" + f", for {call.layer}" * bool(call.layer)
    ranks = {each.call.rank for each in wrong if (each.call.step, each.call.name) == (call.step, call.name)}
    error = first.found.distance(right) / (right.norm or first.found.norm or 1)
    hints = fault, *value_hints(first.found, right, guesses)
    return Difference(call.step, call.during, place, call.micro_batch, sorted(ranks), error, hints)


def _drift_text(replicas: list[Entry]) -> str:
    if not replicas:
        return ""
    sides: dict[int, set[int]] = {}
    for entry in replicas:
        sides.setdefault(entry.fingerprint.bits, set()).update(entry.ranks)
    key, holders = replicas[0].key, ", another on ".join(listed("rank", ranks) for ranks in sides.values())
    return f"copies that should be equal differ in step {key.step}: {key.tensor} has one value on {holders}"


def _summary(pairs: list[Pair]) -> str:
    """How many tensors differ, and by how much at most."""
    errors = [pair.error for pair in pairs if pair.differs]
    return f"{len(errors)}/{len(pairs)}, {max(errors):.0e}" if errors else "agrees" if pairs else "-"
