"""Turn an exception into what a student needs to read."""

import re
import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# What a blanked function and a withheld file raise.
NOT_WRITTEN, WITHHELD = "is not written yet", "is left out of this assignment"
UNWRITTEN = re.compile(rf"Assignment (\d+), task (\w+): ([\w.]+) {NOT_WRITTEN}")

_ADVICE = {
    "CollectiveMismatch": "Every rank must make the same collective calls in the same order, with or without data.",
    "CollectiveTimeout": "This is a deadlock: some rank waits for a message or a collective that never comes.",
    "SystemExit": "Graded code must not exit.",
    "Skipped": "A skipped test earns nothing.",
}


class Wrong(AssertionError):
    """A graded check failed, and the message says all that there is to say."""


def explain(error: BaseException) -> str:
    if isinstance(error, Wrong) or (isinstance(error, NotImplementedError) and UNWRITTEN.match(str(error))):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    others = (str(ROOT / "harness"), f"{ROOT}/.", sys.prefix + "/lib")
    ours = [f for f in frames if f.filename.startswith(f"{ROOT}/") and not f.filename.startswith(others)]
    plumbing = ("communicator.py", "guard.py", "job.py", "link.py", "buffers.py")
    lines = traceback.format_list([f for f in ours if Path(f.filename).name not in plumbing][-4:])
    lines += traceback.format_exception_only(error)
    text = "".join(lines).replace("If it is only slow, raise --timeout.\n", "")
    if re.search("'Parameter' object has no attribute '(data|grad)'", text) or text.endswith(
        ("AttributeError: data\n", "AttributeError: grad\n")
    ):
        text += "Likely mistake: a buffer was used or detached while it was not attached to the unit."
    text = re.sub(r"barrier\(\) at \S*harness/ranks.py:\d+.*", "had finished, and made no such call", text)
    return (text + _ADVICE.get(type(error).__name__, "")).replace(f"{ROOT}/", "").rstrip()


def printable(text: str) -> str:
    """A message may quote the submission, which must not steer the instructor's terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def require_own_code() -> None:
    """An installed minitrain can supply the modules that a starter leaves out."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.partition(".")[0] == "minitrain" else None
        if file and not Path(file).resolve().is_relative_to(ROOT / "minitrain"):
            raise Wrong(
                f"{name} was imported from another copy of minitrain. Only this folder's code counts."
            )
