"""The gpt and llama recipes, after nanoGPT's example for a CPU. docs/gpt.md shows how to use them."""

import os
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from minitrain import nn
from minitrain.comm import Communicator
from minitrain.comm.shared_errors import on_first_rank
from minitrain.data.text.loading import load_text
from minitrain.data.text.text_data import Text
from minitrain.data.text.tokenizing import Tokenizer
from minitrain.errors import UsageError, warn
from minitrain.interop.huggingface.hub import HUB, revision_of
from minitrain.models.llama import llama_sizes
from minitrain.recipes.blueprint import Blueprint
from minitrain.recipes.load_once import load_everywhere
from minitrain.recipes.task import TrainingTask
from minitrain.train.settings import Settings
from minitrain.validation import flag

# fmt: off
_SHAPE = {"layers": 4, "heads": 4, "width": 128, "context": 64}
_TRAINING = {
    "optimizer": "adamw", "beta2": 0.99, "weight_decay": 0.1, "clip_norm": 1.0,
    "lr": 1e-3, "warmup_steps": None, "schedule": "cosine", "min_lr": 1e-4,
    "batch_size": 12, "train_steps": 2000, "evaluate_every": 250,
}
# fmt: on
LLAMA_SHAPE = ("kv_heads", "ffn_width", "experts", "active_experts")
_EVALUATION_VALUES = 1 << 26  # 256 MB in fp32.


@dataclass(frozen=True)
class TextRecipe:
    name: str
    lr_batch_size: int | None = None

    @property
    def shape(self) -> dict[str, Any]:
        """The settings that shape the model, with their defaults. None is worked out from the others."""
        return _SHAPE | dict.fromkeys(LLAMA_SHAPE if self.name == "llama" else ())

    @property
    def defaults(self) -> dict[str, Any]:
        return self.shape | _TRAINING

    def task(
        self, settings: Settings, comm: Communicator, config: dict[str, Any] | None = None
    ) -> TrainingTask:
        """Collective: loads the data. The `config` of a run to be restored stands in for its `init_from`."""
        if settings.image_size is not None:
            raise UsageError(f"--image-size does not apply to the {self.name} recipe")
        if settings.init_from and not settings.init_from.startswith(HUB):
            settings = replace(settings, init_from=os.path.abspath(settings.init_from))
        with comm.without_deadline():
            start = on_first_rank(comm, partial(_starting_model, settings.init_from, config))
            planned = self._continued(settings, start) if start else self._new(settings)
            planned.model(settings.dropout)  # A bad shape should not have to wait for a download.
            text = _load(settings, planned.context, start, (config or {}).get("data_fingerprint"), comm)

        own = {"characters": text.characters} if text.characters else None
        blueprint = planned if start else replace(planned, vocabulary=text.vocabulary, tokenizer=own)
        shape = {name: getattr(blueprint, name) for name in self.shape}
        settings = replace(settings, **shape, data=text.source, test_data=text.test_source)
        if settings.eval_batch_size == Settings.eval_batch_size:
            fitting = max(_EVALUATION_VALUES // _values_per_window(blueprint), 1)
            settings = replace(settings, eval_batch_size=min(fitting, settings.eval_batch_size))
        if comm.rank == 0 and not len(text.test):
            warn(
                "there is no test set: a tenth of the data is less than one window or row. "
                "Give more data, a shorter --context, or --test-data"
            )
        about = blueprint.config() | {
            "data_description": text.description,
            "data_fingerprint": text.fingerprint,
            "init_revision": config.get("init_revision") if config else revision_of(settings.init_from or ""),
        }
        model = blueprint.model(settings.dropout)
        return TrainingTask(settings, model, text.train, text.test, nn.token_cross_entropy, about=about)

    def rebuilds(self, config: dict[str, Any]) -> bool:
        return "vocabulary" in config and "positions" in config

    def task_of_run(self, config: dict[str, Any]) -> TrainingTask:
        settings = Settings.from_config(config)
        return TrainingTask(
            settings, Blueprint.from_config(config).model(settings.dropout), loss=nn.token_cross_entropy
        )

    def _new(self, settings: Settings) -> Blueprint:
        """A new model's vocabulary is not known until the data has been read."""
        shape = {name: getattr(settings, name) or default for name, default in self.shape.items()}
        new = Blueprint(vocabulary=1, **shape, positions=shape["context"], tokenizer=None, recipe=self.name)
        if self.name == "gpt":
            return new
        kv_heads, ffn_width, head_dim = llama_sizes(new.width, new.heads, new.kv_heads, new.ffn_width, None)
        if new.active_experts and not new.experts:
            raise UsageError("--active-experts needs --experts")
        active = new.experts and (new.active_experts or min(new.experts, 2))
        return replace(new, kv_heads=kv_heads, ffn_width=ffn_width, head_dim=head_dim, active_experts=active)

    def _continued(self, settings: Settings, start: Blueprint) -> Blueprint:
        """The model of `--init-from`. Of its shape, only the window may change."""
        source, context = settings.init_from, settings.context or start.context
        if start.recipe != self.name:
            raise UsageError(f"{source} is no {self.name} model; give --recipe {start.recipe}")
        for name in self.shape:
            if name != "context" and getattr(settings, name) not in (None, getattr(start, name)):
                raise UsageError(
                    f"{flag(name)} is {getattr(settings, name)}, but {source} has {getattr(start, name)}; "
                    "leave it out, since the shape comes from there"
                )
        if self.name == "gpt" and context > start.positions:  # Rotary positions have no table to run out of.
            raise UsageError(f"--context is {context}, but {source} knows only {start.positions} positions")
        return replace(start, context=context, positions=max(context, start.positions))


def _starting_model(source: str | None, resumed: dict[str, Any] | None) -> Blueprint | None:
    if not source:
        return None
    return Blueprint.from_config(resumed) if resumed else Blueprint.from_source(source)


def _load(
    settings: Settings, context: int, start: Blueprint | None, fingerprint: str | None, comm: Communicator
) -> Text:
    """Rank 0 goes first, so that a text or a tokenizer is downloaded once."""

    @cache
    def tokenizer() -> Tokenizer:
        if start is None or (opened := start.open_tokenizer()) is None:
            raise UsageError(
                f"this is text, but {settings.init_from} has no tokenizer.json; give tokens, as .npy or .bin"
            )
        return opened

    def load(source: str | None, test: str | None) -> Text:
        known = (start.vocabulary, tokenizer) if start else (None, None)
        return load_text(
            "opticks" if source is None else source,
            test,
            context,
            *known,
            pack=settings.pack,
            token_type=settings.token_type,
            resumed_fingerprint=fingerprint,
        )

    return load_everywhere(load, settings, comm)


def _values_per_window(blueprint: Blueprint) -> int:
    """Roughly what an evaluation holds: the logits and their gradient, and the activations of one block."""
    in_a_block = blueprint.heads * blueprint.context + max(
        16 * blueprint.width, 5 * (blueprint.ffn_width or 0)
    )
    return blueprint.context * (2 * blueprint.vocabulary + in_a_block)
