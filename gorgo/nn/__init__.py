"""Neural networks: activations, losses, convolution, pooling, attention, layers and weights.

Each loss is a mean, or with `reduction` "sum" or "none", the sum or every term. The initialisers
give NumPy arrays: a matrix is (inputs, outputs), and a kernel is (filters, channels, window...).
"""

from gorgo.nn.activations import elu, gelu, leaky_relu, log_sigmoid, relu, selu, silu, softplus
from gorgo.nn.convolution import conv, conv_transpose
from gorgo.nn.dot_product_attention import attention
from gorgo.nn.dropout_mask import dropout
from gorgo.nn.initialisers import glorot_normal, glorot_uniform, he_normal, he_uniform
from gorgo.nn.layers import LSTM, BatchNorm, Conv, Embedding, Layer, LayerNorm, Linear
from gorgo.nn.losses import binary_cross_entropy, cross_entropy, huber, mae, mse
from gorgo.nn.normalisation import batch_norm, layer_norm, running_statistics
from gorgo.nn.pooling import avg_pool, max_pool
from gorgo.ops.exponential import sigmoid
from gorgo.ops.softmax_family import log_softmax, softmax
from gorgo.ops.trigonometric import tanh

__all__ = [
    "relu",
    "leaky_relu",
    "elu",
    "selu",
    "gelu",
    "silu",
    "softplus",
    "sigmoid",
    "log_sigmoid",
    "tanh",
    "softmax",
    "log_softmax",
    "cross_entropy",
    "binary_cross_entropy",
    "mse",
    "mae",
    "huber",
    "conv",
    "conv_transpose",
    "max_pool",
    "avg_pool",
    "layer_norm",
    "batch_norm",
    "running_statistics",
    "attention",
    "dropout",
    "Layer",
    "Linear",
    "Conv",
    "Embedding",
    "LSTM",
    "LayerNorm",
    "BatchNorm",
    "glorot_uniform",
    "glorot_normal",
    "he_uniform",
    "he_normal",
]


def __dir__() -> list[str]:
    return __all__
