"""What rebuilds a language model and its tokenizer, and how to read that from whatever `--init-from` names."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from minitrain import models, nn
from minitrain.data.text.tokenizing import Characters
from minitrain.errors import UsageError
from minitrain.interop.huggingface.hub import HUB, TOKENIZER
from minitrain.interop.huggingface.reading import is_published, read_published
from minitrain.interop.huggingface.tokenizer import PublishedTokenizer, load_tokenizer, tokenizer_files
from minitrain.interop.safetensors_file import SUFFIX, metadata_of
from minitrain.nn.rotary import Scaling
from minitrain.runs.folder import CONFIG, json_object, read_config
from minitrain.validation import require

TEXT_RECIPES = ("gpt", "llama")
_SIZES = ("vocabulary", "layers", "heads", "width", "positions", "context")
_OF_LLAMA = ("kv_heads", "ffn_width", "head_dim", "rope_theta", "rope_scaling", "norm_eps", "tied")
_OF_EXPERTS = ("experts", "active_experts")
_USUAL_CONTEXT = 1024  # A published Llama may know 100,000 positions, far too many for a default window.
_MOST_LAYERS = 10_000  # Far more would take minutes just to declare, before any check of memory could run.


@dataclass(frozen=True)
class Blueprint:
    """Each field is the key of that name in config.json."""

    vocabulary: int
    layers: int
    heads: int
    width: int
    positions: int  # Rows of a GPT's position table; for a Llama, the longest window that it was trained on.
    context: int  # The window of this run, which may be shorter.
    tokenizer: dict[str, str] | None  # {"characters": "…"}, {"published": SOURCE}, or None for bare tokens.
    recipe: str = "gpt"
    # The further arguments of `models.llama`.
    kv_heads: int | None = None
    ffn_width: int | None = None
    head_dim: int | None = None
    rope_theta: float = 10_000.0
    rope_scaling: Scaling | None = None
    norm_eps: float = 1e-5
    tied: bool = True
    experts: int | None = None
    active_experts: int | None = None

    def model(self, dropout: float = 0.0) -> nn.Sequential:
        require("--layers", self.layers, self.layers <= _MOST_LAYERS, f"at most {_MOST_LAYERS:,}")
        shape: dict[str, Any] = {"layers": self.layers, "heads": self.heads, "width": self.width}
        if self.recipe == "gpt":
            return models.gpt(self.vocabulary, **shape, context=self.positions, dropout=dropout)
        shape |= {name: getattr(self, name) for name in _OF_LLAMA + _OF_EXPERTS * bool(self.experts)}
        return models.llama(self.vocabulary, **shape, dropout=dropout)

    def config(self) -> dict[str, Any]:
        """The fields that apply to this recipe."""
        unused = _OF_LLAMA * (self.recipe == "gpt") + _OF_EXPERTS * (not self.experts)
        return {name: value for name, value in asdict(self).items() if name not in unused}

    def open_tokenizer(self) -> PublishedTokenizer | Characters | None:
        if self.tokenizer is None:
            return None
        if "characters" in self.tokenizer:
            return Characters(self.tokenizer["characters"])
        return load_tokenizer(self.tokenizer["published"])

    def metadata(self) -> dict[str, str]:
        """For an export, so that `--init-from` can rebuild the model and its tokenizer from that file alone."""
        source = (self.tokenizer or {}).get("published")
        return {"gpt": json.dumps(self.config())} | (tokenizer_files(source) if source else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], where: object = CONFIG) -> "Blueprint":
        shape: dict[str, Any] = {name: config.get(name) for name in _SIZES}
        for name, size in shape.items():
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
        if config.get("recipe", "gpt") != "gpt":
            shape |= _of_llama(config, where)
        return cls(**shape, tokenizer=tokenizer)

    @classmethod
    def from_source(cls, source: str) -> "Blueprint":
        """Of a GPT-2 or a Llama in Hugging Face's format, or of a run's folder, checkpoint or export."""
        if is_published(source):
            published = read_published(source)
            shape, positions = dict(published.shape), published.shape["context"]
            if published.architecture == "llama":
                shape["context"] = min(positions, _USUAL_CONTEXT)
            tokenizer = {"published": source} if tokenizer_files(source) else None
            return cls(**shape, positions=positions, tokenizer=tokenizer, recipe=published.architecture)
        path = Path(source)
        if not os.path.exists(path):
            raise UsageError(
                f"there is no {source} to take a model from; a published model is named {HUB}NAME"
            )
        if path.suffix.lower() == SUFFIX and path.is_file():
            return cls.from_config(_of_export(path), path)
        folder = path if path.is_dir() else path.parent
        config = read_config(folder)
        if config.get("recipe") not in TEXT_RECIPES:
            raise UsageError(f"{source} is from another model: it is no run of --recipe gpt or llama")
        return cls.from_config(config, folder / CONFIG)


def _of_llama(config: dict[str, Any], where: object) -> dict[str, Any]:
    """None of them may be missing, since a default in its place could be another model with the same shapes."""
    match config:
        case {
            "recipe": "llama",
            "kv_heads": int() | None,
            "ffn_width": int() | None,
            "head_dim": int() | None,
            "rope_theta": int() | float(),
            "rope_scaling": None | [int() | float(), int() | float(), int() | float(), int()] as scaling,
            "norm_eps": int() | float(),
            "tied": bool(),
        }:
            shape = {name: config[name] for name in ("recipe", *_OF_LLAMA)}
            # The tensors' names show if these are lost.
            shape |= {name: config.get(name) for name in _OF_EXPERTS}
            return shape | {"rope_scaling": scaling and tuple(scaling)}
    raise UsageError(f"{where} is damaged: a Llama needs a valid {', '.join(_OF_LLAMA)}")


def _of_export(path: Path) -> dict[str, Any]:
    metadata = metadata_of(path)
    if "gpt" not in metadata:
        raise UsageError(
            f"{path} is no export of a gpt or llama run; for a model in Hugging Face's format, name its folder"
        )
    described = json_object(metadata["gpt"], str(path))
    return described | ({"tokenizer": {"published": str(path)}} if TOKENIZER in metadata else {})
