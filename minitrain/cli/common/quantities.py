"""Numbers with units, as flags take them."""

import argparse
import re
from collections.abc import Callable

PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_UNITS = PREFIXES | {f"{prefix}i": 1024.0**power for power, prefix in enumerate("kmgt", start=1)}


def byte_count(text: str) -> int:
    """Such as 4096, 512KiB or 1.5GB."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?)\s*([kmgt]i?)?b?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is no size; write it like 4096, 512KiB or 32GB")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def whole_numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no list of whole numbers like 256,256") from None


def quantity(units: dict[str, float], examples: str, least: float = 1e-9) -> Callable[[str], float]:
    """A parser for a number followed by one of `units`."""

    def parse(text: str) -> float:
        match = re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d{1,2})?)\s*(\D*)", text.strip().lower().replace("_", ""))
        if match and match[2] in units and least <= (value := float(match[1]) * units[match[2]]) <= 1e24:
            return value
        raise argparse.ArgumentTypeError(f"cannot use {text!r}; write it like {examples}")

    return parse


def bandwidth(text: str) -> float:
    """In bytes per second. "Gb" is refused: it could mean bits or bytes, which differ eightfold."""
    size, bits = re.subn(r"(?i:bits?)$|b(?i:ps)$", "B", re.sub(r"/s$|(?<=B)ps$", "", text.strip()))
    units = {"": 1.0} | {f"{prefix}b": factor for prefix, factor in PREFIXES.items()}
    try:
        if not size.endswith("b"):
            return quantity(units, "")(size) / (8 if bits else 1)
    except argparse.ArgumentTypeError:
        pass
    raise argparse.ArgumentTypeError(f"cannot use {text!r}; write it like 200Mbit or 12.5GB/s")
