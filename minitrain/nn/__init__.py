"""Layers with hand-written backward passes. There is no tape and no autograd."""

from minitrain.nn import init
from minitrain.nn.activations import GELU, ReLU, SwiGLU
from minitrain.nn.attention import CausalAttention
from minitrain.nn.checks.gradients import check_gradients, check_loss
from minitrain.nn.containers import Chain, Recompute, Sequential
from minitrain.nn.dropout import Dropout
from minitrain.nn.embedding import Embedding, PositionEmbedding, Unembedding
from minitrain.nn.experts import MixtureOfExperts
from minitrain.nn.forward_context import Context
from minitrain.nn.grouped_query import GroupedQueryAttention
from minitrain.nn.images.convolution import Conv2d
from minitrain.nn.images.pooling import AvgPool2d, GlobalAvgPool, MaxPool2d
from minitrain.nn.kv_cache import KVCache
from minitrain.nn.layer import Layer, SplitRule
from minitrain.nn.linear import Flatten, Linear
from minitrain.nn.lora import add_lora, merge_lora
from minitrain.nn.losses import LogSoftmax, cross_entropy, nll, token_cross_entropy
from minitrain.nn.normalization import BatchNorm, LayerNorm, RMSNorm
from minitrain.nn.parameter import Parameter
from minitrain.nn.residual import Residual, Shortcut

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm",
    "CausalAttention",
    "Chain",
    "Context",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GroupedQueryAttention",
    "KVCache",
    "Layer",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "MixtureOfExperts",
    "Parameter",
    "PositionEmbedding",
    "RMSNorm",
    "ReLU",
    "Recompute",
    "Residual",
    "Sequential",
    "Shortcut",
    "SplitRule",
    "SwiGLU",
    "Unembedding",
    "add_lora",
    "check_gradients",
    "check_loss",
    "cross_entropy",
    "init",
    "merge_lora",
    "nll",
    "token_cross_entropy",
]
