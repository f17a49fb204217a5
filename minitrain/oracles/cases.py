"""Which recipes are checked against which framework, and with what settings."""

from dataclasses import dataclass
from typing import Any

from minitrain.errors import UsageError
from minitrain.oracles.references import exchange
from minitrain.oracles.references.exchange import FIRST_LOSS_SCALE, LR_DECAY_EVERY, REPLICAS
from minitrain.recipes.blueprint import TEXT_RECIPES
from minitrain.recipes.catalogue import RECIPES, recipe_settings
from minitrain.train.settings import Settings


@dataclass(frozen=True)
class Framework:
    scripts: dict[str, str]  # From a recipe to its module in references/. The first recipe is the default.
    modules: tuple[str, ...]  # What its interpreter must be able to import.
    processes: int  # JAX holds both replicas in one.


_IN_JAX = {"flax-cnn": "in_flax", "haiku-resnet": "in_haiku"}
_IN_JAX |= dict.fromkeys(("mlp", "gpt", "llama"), "in_flax")
_IN_TORCH = dict.fromkeys(("xla-convnet", "mlp", "gpt"), "in_torch")
FRAMEWORKS = {
    "jax": Framework(_IN_JAX, ("jax", "flax", "optax", "haiku", "jmp", "redco", "tqdm"), 1),
    "mlx": Framework(dict.fromkeys(("mlx-resnet", "mlp", "gpt"), "in_mlx"), ("mlx",), REPLICAS),
    "xla": Framework(_IN_TORCH, ("torch", "torch_xla"), REPLICAS),
    "torch": Framework(_IN_TORCH | {"llama": "in_torch"}, ("torch", "numpy"), REPLICAS),
}
PRECISIONS = ("fp64", "fp32", "fp16")
MESH_SETTINGS = ("tp_size", "pp_size", "pipeline", "slices")  # minitrain's side alone may have a mesh.
_SAMPLE_SIZE, _RESNET_BATCH, _MOST_STEPS = 10_000, 8, 2_000
_SMALL_GPT = {
    "data": "opticks",
    "layers": exchange.LAYERS,
    "heads": exchange.HEADS,
    "width": exchange.WIDTH,
    "context": exchange.CONTEXT,
    "warmup_steps": exchange.WARMUP_STEPS,
}


@dataclass(frozen=True)
class Case:
    framework: str
    recipe: str
    precision: str = "fp64"

    def __post_init__(self) -> None:
        recipes = FRAMEWORKS[self.framework].scripts
        if self.recipe not in recipes:
            raise UsageError(f"the {self.framework} oracle has {', '.join(recipes)}, not {self.recipe}")
        if self.precision == "fp16" and self.recipe != "haiku-resnet":
            raise UsageError("fp16 has one reference: minitrain oracle jax --recipe haiku-resnet")

    def __str__(self) -> str:
        return f"{self.framework}-{self.recipe}-{self.precision}"

    @property
    def is_resnet(self) -> bool:
        return "arch" in RECIPES[self.recipe].defaults

    @property
    def usual_steps(self) -> int:
        return 50 if self.precision == "fp64" and not self.is_resnet else 10

    def settings(self, stage: str, steps: int) -> Settings:
        """The recipe on bundled data. A shorter run is the start of the usual one."""
        if not 1 <= steps <= _MOST_STEPS:  # All batches are handed over at once.
            raise UsageError(f"--steps must be from 1 to {_MOST_STEPS:,}, not {steps}")
        defaults = RECIPES[self.recipe].defaults
        batch = _RESNET_BATCH if self.is_resnet else defaults["batch_size"]
        steps_per_epoch = min(max(steps, self.usual_steps), _SAMPLE_SIZE // batch)
        changes: dict[str, Any] = {
            "data": "mnist-sample",
            "train_samples": steps_per_epoch * batch,
            "test_samples": 16 if self.is_resnet else 100,
            "epochs": -(-steps // steps_per_epoch),
            "batch_size": batch,
            # BatchNorm then sees what one replica sees, however many ranks there are.
            "micro_batch_size": batch // REPLICAS,
            "loss_scale": FIRST_LOSS_SCALE if self.precision == "fp16" else None,
        }
        if self.recipe == "mlp":
            changes["lr_decay_every"] = LR_DECAY_EVERY
        if self.recipe == "haiku-resnet":
            # At the full rate so small a batch diverges, and rounding then grows a hundredfold per step.
            changes["lr"] = defaults["lr"] * batch / defaults["batch_size"]
        if self.recipe in TEXT_RECIPES:
            del changes["epochs"]
            changes |= _SMALL_GPT | {"train_steps": max(steps, self.usual_steps)}
        if self.recipe == "llama":
            changes |= {"kv_heads": exchange.KV_HEADS, "ffn_width": exchange.FFN_WIDTH}
        return recipe_settings(self.recipe, stage=stage, steps=steps, precision=self.precision, **changes)


CASES = [
    Case(name, recipe, precision)
    for precision in PRECISIONS
    for name, framework in FRAMEWORKS.items()
    for recipe in framework.scripts
    if precision != "fp16" or recipe == "haiku-resnet"
]
