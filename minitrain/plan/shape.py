"""A transformer's sizes, which are all that its cost depends on."""

import json
from dataclasses import dataclass

from minitrain.data.text.loading import load_text
from minitrain.errors import UsageError
from minitrain.interop.huggingface.config import Config
from minitrain.interop.huggingface.hub import local_folder
from minitrain.models.llama import llama_sizes
from minitrain.runs.folder import CONFIG
from minitrain.train.settings import Settings

# Their blocks cost what Llama's do. Biases, extra norms and sliding windows are not counted.
_WITH_EXPERTS = ("mixtral", "qwen3_moe", "olmoe")
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "olmo", "olmo2", "phi3", *_WITH_EXPERTS)


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """GPT's block has biases, learnt positions and an MLP of two matrices. Llama's has neither, and three."""

    is_llama: bool
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    vocabulary: int
    context: int
    tied: bool = False
    dropout: bool = False
    positions: int | None = None  # The rows of a GPT's table, if it has more than `context`.
    experts: int = 0  # If a block has a router, its MLPs.
    active_experts: int = 1  # Those that a token goes through.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UsageError(
                f"the model's {self.kv_heads} key-value heads do not divide its {self.heads} heads"
            )
        if self.active_experts > max(self.experts, 1):
            raise UsageError(
                f"a token cannot have {self.active_experts} active experts out of {self.experts}"
            )

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.is_llama else 2

    @property
    def attention_weights(self) -> int:
        """In one block: the queries, keys and values, the output, and the router of its experts."""
        return self.width * (2 * (self.heads + self.kv_heads) * self.head_dim + self.experts)

    @property
    def mlp_weights(self) -> int:
        """In one MLP."""
        return self.mlp_matrices * self.width * self.ffn_width

    @property
    def vector_weights(self) -> int:
        """In one block: norms and biases."""
        return 2 * self.width if self.is_llama else 9 * self.width + self.ffn_width

    @property
    def parameters(self) -> int:
        block = self.attention_weights + max(self.experts, 1) * self.mlp_weights + self.vector_weights
        rows = self.vocabulary * (1 if self.tied else 2) + (
            1 if self.is_llama else 2 + (self.positions or self.context)
        )
        return self.layers * block + rows * self.width

    @property
    def flops_per_token(self) -> int:
        """As MFU counts them: 6 for each use of a weight, all of attention's square, and no recomputation."""
        attention = 2 * self.context * self.heads * self.head_dim
        block = self.attention_weights + self.active_experts * self.mlp_weights + attention
        return 6 * (self.layers * block + self.vocabulary * self.width)


def shape_of_recipe(settings: Settings, vocabulary: int | None) -> ModelShape:
    """Without a `vocabulary`, that of the data."""
    assert settings.layers and settings.heads and settings.width and settings.context
    width, heads, experts = settings.width, settings.heads, settings.experts or 0
    if is_llama := settings.recipe == "llama":
        kv_heads, ffn_width, head_dim = llama_sizes(width, heads, settings.kv_heads, settings.ffn_width, None)
    elif width % heads:
        raise UsageError(f"the heads share the width equally, and {heads} does not divide {width}")
    else:
        kv_heads, ffn_width, head_dim = heads, 4 * width, width // heads
    if vocabulary is None:
        text = load_text(settings.data or "opticks", None, settings.context, token_type=settings.token_type)
        vocabulary = text.vocabulary
    return ModelShape(
        is_llama=is_llama,
        layers=settings.layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn_width=ffn_width,
        vocabulary=vocabulary,
        context=settings.context,
        tied=True,
        dropout=not is_llama,  # As Megatron-LM's GPT has.
        experts=experts,
        active_experts=settings.active_experts or (2 if experts > 1 else 1),
    )


def read_model_config(source: str) -> Config:
    """Of a Hugging Face model: the file itself, its folder, or hf:NAME. No weights are fetched."""
    path = local_folder(source)
    path = path / CONFIG if path.is_dir() else path
    if not path.is_file():
        raise UsageError(f"--model needs a {CONFIG}, a folder with one, or hf:NAME; there is no file {path}")
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(10**7))  # It may be the weights, named by mistake.
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a model's {CONFIG}: it is not valid JSON ({error})") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise UsageError(f"{path} is not a model's {CONFIG}: it has no model_type")
    return Config(fields, source)


def shape_of_config(config: Config) -> ModelShape:
    fields, size = config.fields, config.size
    if fields["model_type"] == "gpt2":
        width, heads = size("n_embd"), size("n_head")
        return ModelShape(
            is_llama=False,
            layers=size("n_layer"),
            width=width,
            heads=heads,
            kv_heads=heads,
            head_dim=max(width // heads, 1),
            ffn_width=size("n_inner", 4 * width),
            vocabulary=size("vocab_size"),
            context=size("n_positions"),
            positions=size("n_positions"),
            tied=bool(fields.get("tie_word_embeddings", True)),
            dropout=bool(fields.get("attn_pdrop", True)),
        )
    if fields["model_type"] not in _LIKE_LLAMA:
        raise UsageError(
            f"{config.source} has the model_type {fields['model_type']!r}; the planner knows the blocks of gpt2, "
            f"{', '.join(_LIKE_LLAMA)}. For another, give the nearest shape with --recipe llama"
        )
    config.require({"decoder_sparse_step": (1,), "mlp_only_layers": ([], None)})
    width, heads = size("hidden_size"), size("num_attention_heads")
    experts = (
        size("num_local_experts", size("num_experts", 1)) if fields["model_type"] in _WITH_EXPERTS else 0
    )
    return ModelShape(
        is_llama=True,
        layers=size("num_hidden_layers"),
        width=width,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", width // heads),
        ffn_width=size("moe_intermediate_size" if "moe_intermediate_size" in fields else "intermediate_size"),
        vocabulary=size("vocab_size"),
        context=size("max_position_embeddings", 2048),
        tied=bool(fields.get("tie_word_embeddings")),
        experts=experts,
        active_experts=size("num_experts_per_tok") if experts else 1,
    )
