"""Reading a model's file and its tensors."""

from __future__ import annotations

import math
import os
from collections.abc import MutableSequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from gorgo.errors import ArgumentError, FormatError, UnsupportedError
from gorgo.graph.dtypes import Array
from gorgo.onnx.values import dtype_of

UNREAD_FIELDS = ("doc_string", "metadata_props")  # never read
MAX_DENSE_BYTES = 2**31  # as much as a dense tensor can have within a file
LFS_POINTER = b"version https://git-lfs"
OTHER_KINDS = {
    LFS_POINTER: "a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`",
    b"PK\x03\x04": "a zip archive (a PyTorch checkpoint, perhaps), not an ONNX model",
    b"\x1f\x8b": "compressed with gzip, so it is not an ONNX model. Unpack it first",
    b"<": "HTML or XML (a download's web page, perhaps), or ONNX's text without the name .onnxtxt",
}


def read_model(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    """The model in a path, bytes, a binary file or a ModelProto, and its path if it has one."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise FormatError("the ONNX model has no graph.")
        return _check_utf8(source), None
    if isinstance(source, str | os.PathLike):
        name, data = source, Path(source).read_bytes()
    else:
        name = getattr(source, "name", "")
        data = source.read() if hasattr(source, "read") else source
    path = Path(name) if name and isinstance(name, str | os.PathLike) else None
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ArgumentError(
            f"onnx.load takes a path, bytes, a binary file or a ModelProto, not {source!r:.60}."
        )
    return _parse(bytes(data), path), path


def _parse(data: bytes, path: Path | None) -> onnx.ModelProto:
    """The file's extension gives its form, as it does for `onnx.load`."""
    what, suffix = str(path or "the data"), path.suffix.lower() if path else ""
    form = onnx.serialization.registry.get_format_from_file_extension(suffix) or "protobuf"
    if not data:
        raise FormatError(f"{what} is empty, so it is not an ONNX model.")
    if form != "protobuf" and not data.startswith(LFS_POINTER):
        return _parse_text(data, form, what)
    for start, kind in OTHER_KINDS.items():
        if data.startswith(start):
            raise FormatError(f"{what} is {kind}.")
    try:
        model = onnx.load_model_from_string(data)
        if model.HasField("graph") and (model.opset_import or model.ir_version < 3):
            return _check_utf8(model)
    except DecodeError:
        pass
    if data[0] == 8:  # the tag of `ir_version`, which comes first
        raise FormatError(f"{what} starts as an ONNX model does, but is truncated or damaged.")
    raise FormatError(
        f"{what} is not an ONNX model. One in a text form needs a name that ends in .json, "
        ".txtpb or .onnxtxt."
    )


def _parse_text(data: bytes, form: str, what: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data.decode("utf-8-sig"), form)
    except UnicodeDecodeError as error:
        raise FormatError(f"{what} is named as text, but is not UTF-8: {error}") from None
    except Exception as error:  # each of the three parsers has errors of its own
        raise FormatError(f"{what} is not an ONNX model in {form} form: {error!s:.300}") from None
    if not model.HasField("graph"):
        raise FormatError(f"{what} is not an ONNX model: it has no graph.")
    return model


def _check_utf8(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, unless a name in it is not UTF-8, which protobuf would give as bytes."""
    messages: list[Any] = [model.graph, *model.opset_import, *model.functions]
    while messages:
        message = messages.pop()
        if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
            messages += message.external_data
            texts = [message.name]
        else:
            texts = []
            for field, value in message.ListFields():
                if (
                    field.type in (field.TYPE_MESSAGE, field.TYPE_STRING)
                    and field.name not in UNREAD_FIELDS
                ):
                    kind: list[Any] = messages if field.type == field.TYPE_MESSAGE else texts
                    kind.extend(value if isinstance(value, MutableSequence) else [value])
        for text in texts:
            if not isinstance(text, str):
                raise FormatError(f"the ONNX model is damaged: the name {text!r:.60} is not UTF-8.")
    return model


def read_tensor(tensor: onnx.TensorProto, model: Path | None) -> Array:
    """A tensor's value. `model` is the path of the file that has it, to find external data by."""
    dtype, shape = dtype_of(tensor.data_type).newbyteorder("<"), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise FormatError(f"the tensor {tensor.name!r} has the shape {shape}.")
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return (
                _read_external(tensor, model, math.prod(shape) * dtype.itemsize)
                .view(dtype)
                .reshape(shape)
            )
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, dtype).reshape(shape)
        return onnx.numpy_helper.to_array(tensor)
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(f"the tensor {tensor.name!r} {shape} is damaged: {error}") from None


def _read_external(tensor: onnx.TensorProto, model: Path | None, size: int) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    what = f"the tensor {tensor.name!r} is kept in {location!r}"
    if model is None:
        raise FormatError(f"{what}. Load the model by its path, so that this file can be found.")
    folder = model.parent
    path = (folder / location).resolve()
    # In a download cache the model and its data are both links, into one other folder.
    homes = (folder.resolve(), model.resolve().parent)
    if Path(location).is_absolute() or not any(map(path.is_relative_to, homes)):
        raise FormatError(
            f"{what}, which leads outside the model's folder. External data is read only from "
            "under that folder: copy the file there, in place of any link."
        )
    if not path.is_file():
        raise FormatError(f"{what}, which is missing from {folder}.")
    offset = int(entries.get("offset", 0))
    if offset < 0 or int(entries.get("length", size)) != size:
        raise FormatError(f"{what}, with an offset or a length that does not fit its shape.")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise FormatError(f"{what}, which is {OTHER_KINDS[LFS_POINTER]}.")
        if offset + size > path.stat().st_size:
            raise FormatError(f"{what}, which is truncated: it needs {offset + size} bytes.")
        return np.memmap(file, np.uint8, "r", offset, size) if size else np.empty(0, np.uint8)


def read_sparse(tensor: onnx.SparseTensorProto, model: Path | None) -> Array:
    """A sparse tensor's value, with its zeros."""
    values, indices = read_tensor(tensor.values, model), read_tensor(tensor.indices, model)
    if math.prod(tensor.dims) * values.itemsize > MAX_DENSE_BYTES:
        raise UnsupportedError(f"a sparse tensor of shape {tuple(tensor.dims)} is too large")
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError) as error:
        raise FormatError(f"the sparse tensor {tensor.values.name!r} is damaged: {error}") from None
    return dense
