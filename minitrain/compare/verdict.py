"""How two loss curves relate: identical to the bit, within a tolerance, or parting at some step."""

from dataclasses import dataclass

import numpy as np

from minitrain.compare.alignment import Alignment, alignments, require_epoch_length
from minitrain.compare.curves import Curve
from minitrain.nn.arrays import Array


def gaps(alignment: Alignment) -> Array:
    """|a − b| / max(|a|, |b|) for each pair. Two losses that are both not finite count as the same."""
    a, b = alignment.pairs.T
    with np.errstate(all="ignore"):
        relative = np.abs(a - b) / np.maximum(np.abs(a), np.abs(b))
    relative[np.isnan(a) | np.isnan(b)] = np.inf
    relative[(a == b) | (np.isnan(a) & np.isnan(b))] = 0.0
    return np.asarray(relative)


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    text: str
    alignment: Alignment


def judge(base: Curve, other: Curve, tolerance: float, steps_per_epoch: int | None = None) -> Verdict:
    """By the first alignment under which they agree, or else by the one that holds longest."""
    ways = alignments(base, other, steps_per_epoch)
    for way in ways:
        if _agreeing(way, tolerance) == len(way.pairs):
            agrees, text = _agreement(way, tolerance)
            head, *rest = text.split("; ")
            return Verdict(agrees, "; ".join([head + _condition(way), *rest]), way)
    way = min(ways, key=lambda way: (-_agreeing(way, tolerance), float(np.median(gaps(way)))))
    if not (rounding := _rounding(way)):
        require_epoch_length(base, other, steps_per_epoch)
    parting = _agreeing(way, tolerance)
    step, (a, b) = way.steps[parting], way.pairs[parting].tolist()
    detail = f"{a!r} and {b!r} differ by more than {tolerance:g}; {_largest(way)}"
    same_rows = "row" in (base.unit, other.unit) and len(way.pairs) == len(base.losses) == len(other.losses)
    if rounding:
        return Verdict(False, f"{rounding}{_condition(way)}; {_largest(way)}, so raise --tolerance", way)
    # Two losses that agree do not do so by chance, and bear out what was assumed.
    is_sure = not way.assumed or same_rows or parting >= 2
    finding = "they part" if is_sure else "no way to line them up agrees; the closest differs"
    return Verdict(False, f"{finding} at {_place(way, step)}{_condition(way)}: {detail}", way)


def _agreeing(way: Alignment, tolerance: float) -> int:
    """How many pairs agree before the first that does not."""
    return int(np.append(gaps(way) > tolerance, True).argmax())


def _rounding(way: Alignment) -> str:
    """If a log's few decimals explain every difference, the words that say so."""
    largest = np.abs(np.diff(way.pairs)).max()
    for log in (curve for curve in (way.base, way.other) if not curve.config):
        finite = log.losses[np.abs(log.losses) < 1e15]
        decimals = next((n for n in range(9) if (np.abs(finite.round(n) - finite) < 5e-13).all()), 0)
        if decimals >= 2 and largest <= 0.51 * 10**-decimals:
            return f"they are equal only to the {decimals} decimals that {log.name} has"
    return ""


def _condition(way: Alignment) -> str:
    return f", if {' and '.join(way.assumed)}" if way.assumed else ""


def _unit(way: Alignment) -> str:
    return "epoch" if way.epoch or "epoch" in (way.base.unit, way.other.unit) else "step"


def _place(way: Alignment, step: int) -> str:
    return f"{_unit(way)} {step // (way.epoch or 1)}"


def _largest(way: Alignment) -> str:
    relative = gaps(way)
    worst = way.steps[relative.argmax()]
    return f"the largest relative difference is {relative.max():.1e}, at {_place(way, worst)}"


def _agreement(way: Alignment, tolerance: float) -> tuple[bool, str]:
    base, other, count = way.base, way.other, len(way.pairs)
    span = f"{count:,} {_unit(way)}{' mean' * bool(way.epoch)}{'s' * (count > 1)}"
    if not way.epoch and not count == len(base.losses) == len(other.losses):
        span = f"the {span} in common (of {len(base.losses):,} and {len(other.losses):,})"
    if np.isnan(way.pairs[:, 0]).all():
        return False, f"neither has a finite loss over {span}"
    if gaps(way).any():
        return True, f"within tolerance {tolerance:g} over {span}; {_largest(way)}"
    ends = [(curve.summary.get("steps"), curve.summary.get("weights_sha256")) for curve in (base, other)]
    if ends[0][0] != ends[1][0] or None in (*ends[0], *ends[1]):
        return True, f"identical to the bit in loss over {span}"
    if ends[0] == ends[1]:
        return True, f"identical to the bit, in loss over {span} and in the final weights"
    # The last update, and BatchNorm's running statistics, reach no training loss.
    return (
        tolerance > 0,
        f"the losses are equal over {span}, so within tolerance, but the final weights differ",
    )
