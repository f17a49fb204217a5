"""What a wrong tensor looks like. A fingerprint is linear, so a guess can be tried without the tensor itself."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction

from minitrain.check.differences import Pair
from minitrain.recording.entries import Key, Recording
from minitrain.recording.fingerprint import Fingerprint

_NUMBERS = ("loss", "gradient norm", "learning rate")
_EXPLAINED = 0.04  # A guess fits if it leaves no more than this share of the difference.


def value_hints(
    found: Fingerprint, expected: Fingerprint, guesses: Mapping[str, Fingerprint], is_number: bool = False
) -> Iterator[str]:
    """The first pattern that fits, if any. `guesses` are other tensors that it might be, by their description."""
    left = _EXPLAINED * found.distance(expected)
    if not math.isfinite(found.norm):
        yield "it is not finite"
    elif not found.norm:
        yield "it is all zeros"
    elif fitting := [text for text, guess in guesses.items() if found.distance(guess) < left / 4]:
        yield fitting[0]
    elif expected.norm and math.isfinite(expected.norm) and any(expected.projections):
        dot = sum(a * b for a, b in zip(found.projections, expected.projections, strict=True))
        factor = dot / sum(b * b for b in expected.projections)
        simple = Fraction(factor).limit_denominator(16)
        if simple not in (0, 1) and found.distance(expected.times(float(simple))) < left / 40:
            yield f"it is exactly {simple} times what it should be"
        elif is_number:
            yield f"its size is {found.norm:.10g} in place of {expected.norm:.10g}"
        elif found.distance(expected.times(factor)) < left * (1 if abs(factor - 1) > 1e-5 else 2):
            digits = 2 + max(0, -math.floor(math.log10(abs(factor - 1) or 1)))
            yield f"it is {factor:.{digits}f} times what it should be"
        elif math.isclose(found.norm, expected.norm, rel_tol=1e-12) and left > 1e-4 * expected.norm:
            yield "it has the right values in the wrong places"


def tensor_hints(first: Pair, pairs: list[Pair], found: Recording, expected: Recording) -> Iterator[str]:
    key = first.key
    guesses = {**_other_tensors(key, first.expected, expected), **_partial_sums(key, found)}
    yield from value_hints(first.found.fingerprint, first.expected, guesses, key.what in _NUMBERS)

    if key.what == "weights":
        yield from _late_weights(first, pairs)

    # The same tensor in the step's other micro-batches; or, after the passes, all tensors of its kind.
    alike = [p for p in pairs if p.key[:2] == key[:2] and (not key.layer or p.key[:5] == key[:5])]
    everyone = {rank for pair in alike for rank in pair.found.ranks}
    suspects = {rank for pair in alike if pair.differs for rank in pair.found.ranks}
    if suspects < everyone:
        yield f"only {listed('rank', suspects)}: it is right on {listed('rank', everyone - suspects)}"
    elif len(everyone) > 1 and key.micro_batch is not None:
        yield f"in this step it is wrong on each of the {len(everyone)} ranks that compute it"
    batches = {pair.key.micro_batch for pair in alike if pair.key.micro_batch is not None}
    right = batches - {pair.key.micro_batch for pair in alike if pair.differs}
    if right and suspects == everyone:
        yield f"it is right in {listed('micro-batch', right)}"
    names = {pair.key.tensor for pair in alike}
    wrong_names = list(dict.fromkeys(pair.key.tensor for pair in alike if pair.differs))
    if len(wrong_names) < len(names):
        shown = ", ".join(wrong_names[:4]) + ", …" * (len(wrong_names) > 4)
        yield f"only {len(wrong_names)} of the {len(names)} tensors: {shown}"
    elif len(names) > 1:
        yield f"all {len(names)} tensors differ"


def listed(noun: str, numbers: Iterable[int]) -> str:
    *others, last = map(str, sorted(numbers))
    plural = f"{noun}es" if noun.endswith("h") else f"{noun}s"
    return f"{plural} {', '.join(others)} and {last}" if others else f"{noun} {last}"


def _late_weights(first: Pair, pairs: list[Pair]) -> Iterator[str]:
    """A tensor that lies across two shards may be only partly old, but its neighbours then show the pattern."""
    before = {p.key._replace(step=p.key.step + 1): p.expected for p in pairs if p.key.what == "weights"}
    wrong = [pair for pair in pairs if pair.differs and pair.key[:2] == first.key[:2]]
    late = [p for p in wrong if p.key in before and p.found.fingerprint.bits == before[p.key].bits]
    if late and first not in late:
        yield f"other weights are one step late, such as {late[0].key.tensor} on {listed('rank', late[0].found.ranks)}"


def _other_tensors(key: Key, right: Fingerprint, expected: Recording) -> dict[str, Fingerprint]:
    guesses = {}
    for entry in expected.entries:
        other = entry.key
        if other == key._replace(step=key.step - 1):
            guesses[f"one step late: it is what it was in step {other.step}"] = entry.fingerprint
            guesses[f"it still includes that of step {other.step}"] = entry.fingerprint + right
        elif other._replace(micro_batch=key.micro_batch) == key != other and key.what != "weights":
            guesses[f"it is that of micro-batch {other.micro_batch}"] = entry.fingerprint
        elif key.what == "updated weights" and _is_of(other, "weights", key):
            guesses["the update has not changed it"] = entry.fingerprint
    return guesses


def _partial_sums(key: Key, found: Recording) -> dict[str, Fingerprint]:
    """A summed gradient may lack some of its terms."""
    terms: dict[str, dict[Key, Fingerprint]] = defaultdict(dict)
    for entry in found.entries if key.what == "summed gradient" else ():
        other = entry.key
        if _is_of(other, "weight gradient", key):
            for source in (
                f"rank {entry.ranks[0]}",
                f"micro-batch {other.micro_batch}",
                f"context block {other.block}",
                f"layer {other.layer}",
            ):
                terms[source][other] = entry.fingerprint
    return {f"it has only the terms from {s}": sum(own.values(), Fingerprint()) for s, own in terms.items()}


def _is_of(other: Key, what: str, key: Key) -> bool:
    """Whether `other` is that of the same parameter in the same step."""
    return (other.what, other.step, other.tensor, other.slice) == (what, key.step, key.tensor, key.slice)
