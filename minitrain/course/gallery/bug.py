"""What the gallery says of a bug."""

from collections.abc import Mapping
from dataclasses import dataclass

# Models that train in a second. ROWS is for ROWS_FILE, which has targets that do not count.
MLP = "--data mnist-sample --hidden 32,32 --bucket-size 0"
GPT = "--recipe gpt --layers 2 --heads 2 --width 16 --context 16 --batch-size 8 --warmup-steps 0"
LLAMA = GPT.replace("gpt", "llama")
ROWS_FILE = "counting.jsonl"
ROWS = f"{GPT.replace('--context 16', '--context 48')} --data {ROWS_FILE}"


@dataclass(frozen=True, kw_only=True)
class Bug:
    """A student sees only `symptom` and the flags."""

    description: str  # One sentence.
    symptom: str
    model: str  # Flags that decide the result.
    mesh: str = ""  # Flags that should not.
    stage: str = "ddp"
    ranks: int = 2
    edits: Mapping[str, tuple[str, str]]  # (right, wrong) fragments of text, by "file::function".
    tool: str = "check"  # What reveals it: "check", "guards", "timeline" or "meter".
    shows: tuple[str, ...] = ()  # Regular expressions that the evidence matches.
    story: str
    report: str


def located(during: str, place: str, *hints: str) -> tuple[str, ...]:
    """The lines with which `minitrain check` names the first difference."""
    return f"pass +{during}\n", f"in +{place}", *hints
