"""LoRA (Hu et al., 2021): freeze a model, and train a correction of low rank beside each of its matrices.

A matrix of in × out weights gets r·(in + out) that are trained. Only those need a gradient, optimiser state and
communication. Afterwards the correction is added to the matrix, so the tuned model is no larger and no slower.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from minitrain import validation
from minitrain.errors import UsageError
from minitrain.nn import init
from minitrain.nn.arrays import Array, Cache
from minitrain.nn.hyperparameters import is_built_in
from minitrain.nn.layer import Context, Layer, held, is_plain
from minitrain.nn.linear import Linear
from minitrain.nn.parameter import Parameter


class LoRA(Layer):
    """`base` with an adapter: A is (in, rank) and B is (rank, out). B starts at zero, so nothing changes at first."""

    is_tokenwise = True

    def __init__(self, base: Linear, rank: int, alpha: float) -> None:
        inputs, outputs = base.weight.shape
        self.base = base
        self.rank = rank
        self.alpha = alpha
        self.lora_a = Linear(inputs, rank, bias=False)
        self.lora_b = Linear(rank, outputs, bias=False, weight_init=init.constant(0))

    def forward(self, x: Array, context: Context) -> tuple[Array, Cache]:
        """y = base(x) + (α/r)·(x A) B. The product A B, which is as large as W, is never formed."""
        y, base_cache = self.base.forward(x, context)
        low, a_cache = self.lora_a.forward(x, context)
        correction, b_cache = self.lora_b.forward(low * (self.alpha / self.rank), context)
        return y + correction, (base_cache, a_cache, b_cache)

    def backward(self, dy: Array, cache: Cache) -> Array:
        """Both paths get dy, and x gets the sum of what comes back."""
        base_cache, a_cache, b_cache = cache
        dlow = self.lora_b.backward(dy, b_cache) * (self.alpha / self.rank)
        dx: Array = self.base.backward(dy, base_cache) + self.lora_a.backward(dlow, a_cache)
        return dx

    @property
    def weight(self) -> Parameter:
        return self.base.weight

    @property
    def bias(self) -> Parameter | None:
        return self.base.bias

    def _members(self) -> Iterator[tuple[str, object]]:
        """The base's parameters keep the names that they had, so that the plain model's weights still load."""
        yield from self.base.named_parameters().items()
        yield from super()._members()


def add_lora(model: Layer, rank: int, alpha: float | None = None) -> Layer:
    """Freeze `model`, put a `LoRA` in the place of each Linear in it, and return it. `alpha` defaults to 2·rank.

    A Linear that shares its weight with another layer stays as it is, since its adapter could not be merged.
    """
    rank = validation.whole_number("the LoRA rank", rank, least=1)
    alpha = validation.number("alpha", 2 * rank if alpha is None else alpha, lambda v: v > 0, "above 0")
    layers = list(model.named_layers().values())
    if present := {(layer.rank, layer.alpha) for layer in layers if isinstance(layer, LoRA)}:
        if present != {(rank, alpha)}:
            raise UsageError(
                f"the model already has LoRA, with (rank, alpha) = {min(present - {(rank, alpha)})}"
            )
        return model
    uses = [member for layer in layers for _, member in held(vars(layer).items())]
    adapted = {
        id(layer): LoRA(layer, rank, alpha)
        for layer in layers
        if isinstance(layer, Linear) and (is_built_in(layer) or is_plain(layer, Linear))
        if sum(member is layer.weight for member in uses) == 1
    }
    if not adapted:
        raise UsageError("LoRA adapts nn.Linear layers, and the model has none with a weight of its own")
    model.freeze()
    for layer in layers:
        _replaced(vars(layer), adapted)
    return adapted.get(id(model), model)


def _replaced(value: Any, adapted: dict[int, LoRA]) -> Any:
    """`value` with the adapters in place of their layers, also inside dicts, lists and tuples."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _replaced(value[key], adapted)
    elif isinstance(value, tuple) and any(held(enumerate(value))):
        return getattr(value, "_make", tuple)(_replaced(item, adapted) for item in value)
    return adapted.get(id(value), value)


def is_adapter(name: str) -> bool:
    """Whether a parameter's name is that of an A or a B."""
    return f".{name}".endswith((".lora_a.weight", ".lora_b.weight"))


def merge_lora(model: Layer, weights: Mapping[str, Array]) -> Mapping[str, Array]:
    """From the `weights` of a model with LoRA, those with which the plain model computes the same."""
    layers = model.named_layers().items()
    return MergedWeights(
        weights, {n: layer.alpha / layer.rank for n, layer in layers if isinstance(layer, LoRA)}
    )


class MergedWeights(Mapping[str, Array]):
    """W + (α/r)·A B in place of each W, computed when it is read. `scales` has α/r by the layer's name."""

    def __init__(self, weights: Mapping[str, Array], scales: Mapping[str, float]) -> None:
        self._weights = weights
        self._scales = scales
        self._names = dict.fromkeys(name for name in weights if not (scales and is_adapter(name)))

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        layer, _, tensor = name.rpartition(".")
        if tensor != "weight" or layer not in self._scales:
            return self._weights[name]
        a, b = (self._weights[f"{layer}.lora_{half}.weight".lstrip(".")] for half in "ab")
        merged: Array = self._weights[name] + self._scales[layer] * (a @ b)
        return merged

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
