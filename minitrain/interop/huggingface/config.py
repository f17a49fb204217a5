"""A model's config.json, read so that every refusal names its field."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minitrain.errors import UsageError
from minitrain.runs.folder import CONFIG


@dataclass(frozen=True)
class Config:
    fields: Mapping[str, Any]
    source: str | Path

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.fields.get(key) is None else self.fields[key]
        if type(value) is not int or value < 1:
            raise UsageError(f"the {CONFIG} of {self.source} needs a positive whole number as {key}")
        return value

    def amount(self, key: str, default: float | None = None) -> float:
        value = self.fields.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise UsageError(f"the {CONFIG} of {self.source} needs a positive number as {key}")
        return float(value)

    def require(self, allowed: Mapping[str, tuple[Any, ...]]) -> None:
        """Each of these fields must be absent, or have one of the values that minitrain computes."""
        for key, values in allowed.items():
            if self.fields.get(key, values[0]) not in values:
                raise UsageError(
                    f"{self.source} has {key} = {json.dumps(self.fields[key])}, and minitrain computes only "
                    f"{' or '.join(map(json.dumps, values))}"
                )
