"""The `gorgo` command: describe, draw or export an ONNX model or a saved function."""

from __future__ import annotations

import argparse
import io
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import gorgo
from gorgo.errors import ArgumentError, GorgoError
from gorgo.graph.function import all_nodes
from gorgo.graph.node import Result
from gorgo.graph.tree import flatten
from gorgo.storage.files import MAGIC
from gorgo.storage.serialize import deserialize_tape

if TYPE_CHECKING:
    import onnx

Rows = Sequence[tuple[object, object]]


class _Contents:
    """A file that may be read many times, even if it is a pipe."""

    def __init__(self, path: Path) -> None:
        self.name, self._data = path, path.read_bytes()

    def read(self) -> bytes:
        return self._data


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, _escape(f"{self.prog}: {message}. Try {self.prog} --help.") + "\n")


def _parse_shape(text: str) -> tuple[str, list[str]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=batch,3,224")
    return name, sizes.split(",") if sizes else []


def _build_parser() -> _Parser:
    parser = _Parser(
        prog="gorgo", description="Describe, draw or export an ONNX model or a saved function."
    )
    parser.add_argument("--version", action="version", version=f"gorgo {gorgo.__version__}")
    commands = parser.add_subparsers(required=True, metavar="{info,draw,export}")
    info = commands.add_parser("info", help="list the inputs, outputs, parameters and ops")
    draw = commands.add_parser("draw", help="draw the graph as SVG")
    export = commands.add_parser("export", help="write the model as C or WebAssembly")
    for command, run in ((info, _info), (draw, _draw), (export, _export)):
        command.set_defaults(run=run)
        command.add_argument("file", type=Path, help="an ONNX model, or a file from gorgo.save")
        command.add_argument(
            "--shape",
            type=_parse_shape,
            action="append",
            default=[],
            metavar="NAME=SIZES",
            help="a more exact shape for an ONNX input, such as image=1,3,224,224",
        )
    draw.add_argument("-o", "--output", type=Path, help="the SVG file (default: standard output)")
    draw.add_argument(
        "--max-nodes", type=int, default=400, metavar="N", help="the most boxes (default: 400)"
    )
    export.add_argument(
        "-o", "--output", type=Path, default=Path(), metavar="FOLDER", help="(default: this one)"
    )
    export.add_argument("--target", choices=("c", "wasm"), default="c", help="(default: c)")
    export.add_argument("--name", default="model", help="of the files and the C function")
    export.add_argument("--isa", help="avx2 or avx512, for C that needs such a processor")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status. A failure is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console's encoding may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _build_parser().parse_args(argv)
    try:
        options.run(options, _Contents(options.file))
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(_escape(f"gorgo: {' '.join(_describe_error(error).split())}"), file=sys.stderr)
        return 1
    return 0


def _describe_error(error: Exception) -> str:
    if isinstance(error, GorgoError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {error}"


def _escape(text: object) -> str:
    """Text with its control characters escaped, since names come from other people's files."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _load_saved(options: argparse.Namespace, file: _Contents) -> gorgo.VM | None:
    """Load the function in the file, or return None if the file is not a saved function."""
    start = file.read()[: len(MAGIC)]
    if not start or not MAGIC.startswith(start):
        return None
    if options.shape:
        raise ArgumentError(f"--shape is for ONNX models, and {options.file} is a saved function.")
    return gorgo.VM(deserialize_tape(str(options.file), file.read), "numpy")


def _draw(options: argparse.Namespace, file: _Contents) -> None:
    subject: Any = _load_saved(options, file)
    if options.output and options.output.exists() and options.output.samefile(options.file):
        raise ArgumentError(f"the picture would replace {options.file}. Give -o another name.")
    if subject is None:
        from gorgo.onnx import load

        # As Params, the weights are drawn with their names.
        model = load(file, shapes=dict(options.shape), trainable=True)
        subject = dict(zip(model.output_names, model.outputs, strict=True))
    svg = gorgo.draw(subject, options.output, max_nodes=options.max_nodes)
    if options.output is None:
        sys.stdout.buffer.write(svg.encode())


def _export(options: argparse.Namespace, file: _Contents) -> None:
    vm = _load_saved(options, file)
    if vm is None:
        from gorgo.onnx import load

        model = load(file, shapes=dict(options.shape))
        named = dict(zip(model.output_names, model.outputs, strict=True))
        outputs = named if len(named) == len(model.outputs) else model.outputs
        vm = gorgo.compile(model.inputs, outputs, backend="numpy")
    for path in gorgo.export(vm, options.output, options.target, options.name, isa=options.isa):
        print(_escape(f"{path}: {path.stat().st_size:,} bytes"))


def _info(options: argparse.Namespace, file: _Contents) -> None:
    vm = _load_saved(options, file)
    lines = list(_describe_function(vm) if vm else _describe_model(file, dict(options.shape)))
    lines[0] = f"{options.file}: {lines[0]}, {len(file.read()):,} bytes"
    print("\n".join(map(_escape, lines)))


def _format_section(title: str, rows: Rows) -> Iterator[str]:
    yield title if rows else f"{title} none"
    width = max((len(str(name)) for name, _ in rows), default=0)
    for name, value in rows:
        yield f"  {name!s:{width}}  {value}"


def _count_parameters(shapes: Sequence[Sequence[Any]]) -> str:
    return f"parameters: {sum(map(math.prod, shapes)):,} in {len(shapes):,} array(s)"


def _count_ops(names: Iterable[str]) -> Iterator[str]:
    counts = Counter(names)
    rows = sorted(counts.items(), key=lambda row: (-row[1], row[0]))
    return _format_section(f"ops: {counts.total():,}" if rows else "ops:", rows)


def _describe_function(vm: gorgo.VM) -> Iterator[str]:
    tape = vm.portable_tape
    yield "a saved gorgo function"
    yield from _format_section("inputs:", [(x.name, x.type) for x in tape.inputs])
    names = _output_names(tape.structure)
    yield from _format_section(
        "outputs:", list(zip(names, (y.type for y in tape.outputs), strict=True))
    )
    yield f"named sizes: {', '.join(tape.signature.bindings) or 'none'}"
    yield _count_parameters([param.shape for param in tape.params.values()])
    yield f"updated by each call: {len(tape.updates):,} array(s)"
    nodes = dict.fromkeys(all_nodes(tape.results))
    yield from _count_ops(
        node.name for node in nodes if node.inputs and not isinstance(node, Result)
    )


def _output_names(structure: Any) -> list[object]:
    """The keys of a dict of outputs, or else their positions."""
    if isinstance(structure, dict) and all(item == 0 for item in structure.values()):
        return list(structure)
    return list(range(len(flatten(structure))))


def _describe_model(file: _Contents, shapes: dict[str, Any]) -> Iterator[str]:
    """All but the last section come from the file, so they do not depend on what gorgo supports."""
    from gorgo.onnx import unsupported
    from gorgo.onnx.protobuf import read_model

    model, _ = read_model(file)
    graph, graphs = model.graph, _all_graphs(model.graph)
    opsets = ", ".join(f"{x.domain} {x.version}".strip() for x in model.opset_import)
    producer = f"{model.producer_name} {model.producer_version}".strip()
    yield f"an ONNX model of opset {opsets or 1}" + (f" from {producer}" if producer else "")
    stored = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    inputs = [x for x in graph.input if x.name not in stored]
    yield from _format_section("inputs:", [(x.name, _format_type(x)) for x in inputs])
    yield from _format_section("outputs:", [(y.name, _format_type(y)) for y in graph.output])
    names = (dim.dim_param for x in inputs for dim in x.type.tensor_type.shape.dim)
    yield f"named sizes: {', '.join(dict.fromkeys(filter(None, names))) or 'none'}"
    arrays: list[Any] = [t for g in graphs for t in (*g.initializer, *g.sparse_initializer)]
    yield _count_parameters([t.dims for t in arrays])
    yield from _count_ops(f"{n.domain}.{n.op_type}".lstrip(".") for g in graphs for n in g.node)
    refusals = unsupported(file, shapes=shapes)
    yield "unsupported:" if refusals else "unsupported: none"
    yield from (f"  {refusal}" for refusal in refusals)


def _all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """A graph, and the bodies within it."""
    graphs = [graph]
    for outer in graphs:  # grows as it goes
        graphs += [a.g for node in outer.node for a in node.attribute if a.HasField("g")]
    return graphs


def _format_type(value: onnx.ValueInfoProto) -> str:
    """Format an ONNX type as gorgo prints it, with ? for a size that has no name."""
    import onnx

    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind != "tensor_type":
        return str(kind or "unknown").removesuffix("_type")
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    names |= {onnx.TensorProto.FLOAT: "float32", onnx.TensorProto.DOUBLE: "float64"}
    sizes = (
        d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in tensor.shape.dim
    )
    shape = ", ".join(map(str, sizes)) if tensor.HasField("shape") else "..."
    return f"{names.get(tensor.elem_type, 'unknown')}[{shape}]"
