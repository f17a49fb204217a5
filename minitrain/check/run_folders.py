"""The first difference between two runs that were trained with `--record`."""

from dataclasses import dataclass
from pathlib import Path

from minitrain.check.differences import added_up, without
from minitrain.check.findings import Findings, findings
from minitrain.recording.entries import read_recording
from minitrain.runs.folder import FINGERPRINTS, read_config
from minitrain.train.settings import Settings

_ROUNDING = {"fp64": 1e-8, "fp32": 1e-4, "fp16": 1e-2, "bf16": 1e-1}  # What the order of sums may explain.


@dataclass(frozen=True)
class RecordedDifference:
    findings: Findings
    verdict: str
    by_bits: bool = False  # Whether the runs promised equal bits, so that no difference is rounding.


def recorded_difference(base: Path, other: Path) -> RecordedDifference | None:
    """None unless both have recorded. The ranks that it names are those of `other`."""
    if not all((folder / FINGERPRINTS).is_file() for folder in (base, other)):
        return None
    recordings = [read_recording(folder) for folder in (other, base)]
    configs = [read_config(folder) for folder in (other, base)]
    runs = [(Settings.from_config(config), config.get("ranks", 1)) for config in configs]
    cuts = {(s.micro_batch_on(ranks), s.slice_count, s.block_count) for s, ranks in runs}
    is_exact = all(settings.exact for settings, _ in runs)
    if not is_exact:  # A rank's gradient buffer may then hold its earlier micro-batches too.
        recordings = [without(recording, "weight gradient") for recording in recordings]
    if len(cuts) > 1:
        recordings = [added_up(recording) for recording in recordings]
    tolerance = 0.0 if is_exact and len(cuts) == 1 else max(_ROUNDING[s.precision] for s, _ in runs)
    found = findings(recordings[0], recordings[1], tolerance)

    if not found.pairs:
        return RecordedDifference(found, "they have recorded no step in common.")
    if found.first:
        verdict = f"their fingerprints part in step {found.first.step}."
    else:
        how = f"within {found.largest_error:.0e}" if found.largest_error else "bit for bit"
        verdict = f"their {len(found.pairs):,} fingerprints agree, {how}."
    if tolerance and found.largest_error:
        verdict += (
            f" Differences below {tolerance:.0e} are taken for rounding, which can also grow past that. For equal "
            "bits, give both runs --exact and the same micro-batch size, slices and context blocks."
        )
    return RecordedDifference(found, verdict, not tolerance)
