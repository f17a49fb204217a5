"""What rebuilds a GPT and its tokenizer, and how to read that from whatever `--init-from` names."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from minitrain import models, nn
from minitrain.data.text.windows import Characters, Tokenizer
from minitrain.errors import UsageError
from minitrain.interop.huggingface.hub import HUB, TOKENIZER
from minitrain.interop.huggingface.reading import is_published, read_published
from minitrain.interop.huggingface.tokenizer import load_tokenizer, tokenizer_files
from minitrain.interop.safetensors_file import SUFFIX, metadata_of
from minitrain.runs.folder import CONFIG, read_config


@dataclass(frozen=True)
class Blueprint:
    """Each field is the key of that name in config.json."""

    vocabulary: int
    layers: int
    heads: int
    width: int
    positions: int  # Rows of the position table.
    context: int  # The window that the model was trained on, which may be shorter.
    tokenizer: dict[str, str] | None  # {"characters": "…"}, {"published": SOURCE}, or None for bare tokens.

    def model(self, dropout: float = 0.0) -> nn.Sequential:
        shape = {"layers": self.layers, "heads": self.heads, "width": self.width}
        return models.gpt(self.vocabulary, **shape, context=self.positions, dropout=dropout)

    def open_tokenizer(self) -> Tokenizer | None:
        if self.tokenizer is None:
            return None
        if "characters" in self.tokenizer:
            return Characters(self.tokenizer["characters"])
        return load_tokenizer(self.tokenizer["published"])

    def metadata(self) -> dict[str, str]:
        """For an export, so that `--init-from` can rebuild the model and its tokenizer from that file alone."""
        source = (self.tokenizer or {}).get("published")
        return {"gpt": json.dumps(asdict(self))} | (tokenizer_files(source) if source else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], where: object = CONFIG) -> "Blueprint":
        sizes = {field.name: config.get(field.name) for field in fields(cls) if field.name != "tokenizer"}
        for name, size in sizes.items():
            if type(size) is not int or size < 1:
                raise UsageError(f"{where} is damaged: its {name} must be a whole number above 0")
        match tokenizer := config.get("tokenizer"):
            case {"characters": str(characters)} if (
                len(set(characters)) == len(characters) == config["vocabulary"]
            ):
                pass
            case {"published": str()} | None if "characters" not in (tokenizer or {}):
                pass
            case _:
                raise UsageError(f"{where} is damaged: its tokenizer does not describe the vocabulary")
        return cls(**{name: config[name] for name in sizes}, tokenizer=tokenizer)

    @classmethod
    def from_source(cls, source: str) -> "Blueprint":
        """Of a GPT-2 in Hugging Face's format, or of a gpt run's folder, checkpoint or export."""
        if is_published(source):
            shape = read_published(source).shape
            tokenizer = {"published": source} if tokenizer_files(source) else None
            return cls(**shape, positions=shape["context"], tokenizer=tokenizer)
        path = Path(source)
        if not os.path.exists(path):
            raise UsageError(
                f"there is no {source} to take a model from; a published model is named {HUB}NAME"
            )
        if path.suffix.lower() == SUFFIX and path.is_file():
            return cls.from_config(_of_export(path), path)
        folder = path if path.is_dir() else path.parent
        config = read_config(folder)
        if config.get("recipe") != "gpt":
            raise UsageError(f"{source} is from another model: it is no run of --recipe gpt")
        return cls.from_config(config, folder / CONFIG)


def _of_export(path: Path) -> dict[str, Any]:
    metadata = metadata_of(path)
    try:
        described = json.loads(metadata.get("gpt", "null"))
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if not isinstance(described, dict):
        raise UsageError(
            f"{path} is no export of a gpt run; for a model in Hugging Face's format, name its folder"
        )
    return described | ({"tokenizer": {"published": str(path)}} if TOKENIZER in metadata else {})
