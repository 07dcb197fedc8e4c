"""Fourier transforms and the mel filter bank."""

from __future__ import annotations

import numpy as np

import gorgo as gg
from gorgo.errors import FormatError
from gorgo.graph.dims import Size
from gorgo.graph.node import Node
from gorgo.nn.windows import WindowAxis, windows
from gorgo.onnx.registry import converter
from gorgo.onnx.values import dtype_of, integers, require, sizes, static_value, unify_sizes
from gorgo.ops.operands import one_axis
from gorgo.ops.views import reshaped


def _signal(x: Node) -> Node:
    """From a last axis of parts."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise FormatError(f"the last axis of the signal {x.shape} must be 1 (real) or 2 (complex)")
    return x[..., 0] if x.shape[-1] == 1 else gg.Complex(x[..., 0], x[..., 1])


def _parts(z: Node) -> Node:
    return gg.stack([z.real, z.imag], -1)


def _forward(z: Node, length: Size, onesided: int) -> Node:
    if onesided and z.dtype.kind != "c":
        return gg.fft.rfft(z, length)
    return gg.fft.fft(z, length)[..., : length // 2 + 1 if onesided else None]


@converter("DFT", until=20)
def dft(x: Node, dft_length: Node | None = None, *, axis: int, inverse: int, onesided: int) -> Node:
    axis = one_axis("DFT", axis, x.ndim)
    z = gg.moveaxis(_signal(x), axis, -1)
    length = 2 * (z.shape[-1] - 1) if inverse and onesided else z.shape[-1]
    if dft_length is not None:
        (length,) = sizes(dft_length)
    require(length - 1, "the length of a DFT must be positive")
    if inverse and onesided:
        return gg.moveaxis(gg.fft.irfft(z, length), -1, axis)[..., None]
    z = gg.fft.ifft(z, length) if inverse else _forward(z, length, onesided)
    return _parts(gg.moveaxis(z, -1, axis))


@converter("DFT", since=20)
def dft_with_axis(
    x: Node,
    dft_length: Node | None = None,
    axis: Node | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Node:
    (along,) = [-2] if axis is None else integers(axis)
    return dft(x, dft_length, axis=along, inverse=inverse, onesided=onesided)


@converter("STFT")
def stft(
    signal: Node,
    frame_step: Node,
    window: Node | None = None,
    frame_length: Node | None = None,
    *,
    onesided: int,
) -> Node:
    (step,) = integers(frame_step)
    z = _signal(signal[..., None] if signal.ndim == 2 else signal)
    if z.ndim != 2 or step < 1:
        raise FormatError(f"the signal {signal.shape} has no frames at steps of {step}")
    length = z.shape[1] if window is None else window.size
    if frame_length is not None:
        (stated,) = sizes(frame_length)
        length = stated if window is None else unify_sizes(length, stated)
    for margin in (length - 1, z.shape[1] - length):
        require(margin, f"a frame of {length} does not fit the signal {signal.shape}")
    frames = windows(z, [WindowAxis(length, step, 1, 0, 0)], 2)
    frames = frames if window is None else frames * reshaped(window, (length,))
    return _parts(_forward(frames, length, onesided))


@converter("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Node,
    dft_length: Node,
    sample_rate: Node,
    lower_edge_hertz: Node,
    upper_edge_hertz: Node,
    *,
    output_datatype: int,
) -> Node:
    (bands,), (length,), (rate,) = map(integers, (num_mel_bins, dft_length, sample_rate))
    hertz = np.array([static_value(lower_edge_hertz).item(), static_value(upper_edge_hertz).item()])
    if min(bands, length, rate) < 1 or not 0 <= hertz[0] <= hertz[1] <= rate:
        raise FormatError(f"there are no {bands} bands over {hertz} Hz at a sample rate of {rate}")
    low, high = 2595 * np.log10(1 + hertz / 700)
    mels = np.linspace(low, high, bands + 2, endpoint=False)
    edges = np.floor(700 * (10 ** (mels / 2595) - 1) * (length + 1) / rate)
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    offset = np.arange(length // 2 + 1)[:, None] - peak
    width = np.maximum(np.where(offset < 0, peak - left, right - peak), 1)
    return gg.Constant(np.maximum(1 - abs(offset) / width, 0), dtype_of(output_datatype))
