"""The recipes' models. Those for images take their shape (H, W, C) and the number of classes."""

from minitrain.models.cnn import flax_cnn, xla_convnet
from minitrain.models.dense import mlp
from minitrain.models.generation import generate
from minitrain.models.llama import llama
from minitrain.models.resnets import resnet
from minitrain.models.transformer import gpt

__all__ = ["flax_cnn", "generate", "gpt", "llama", "mlp", "resnet", "xla_convnet"]
