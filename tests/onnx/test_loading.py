"""`load`: dimensions, control flow, functions, weights, files and refusals.

Models are written in ONNX's text syntax, and onnxruntime is the reference.
"""

import io
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import gorgo as gg
from gorgo.onnx import Backend, load, unsupported

ROOT = Path(__file__).parents[2]
F32 = np.float32


def parse(text, opset=18, **weights):
    imports = f'"": {opset}, "local": 1, "com.acme": 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> g {text}")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def compiled(model, backend="numpy", **options):
    loaded = load(model, **options)
    return gg.compile(loaded.inputs, loaded.outputs, backend=backend)


def reference(model, *arrays):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model if isinstance(model, str) else model.SerializeToString()
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def assert_agree(function, model, *arrays):
    for found, expected in zip(function(*arrays), reference(model, *arrays), strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)


def ints(**values):
    return {name: np.array(value, np.int64) for name, value in values.items()}


NUMBERS = ints(i0=0, i1=1, i2=2, i3=3, v0=[0], v1=[1], v2=[2], m1=[-1], m3=[-3], most=[2**63 - 1])
NUMBERS |= ints(least=[-(2**63)], most32=[2**31 - 1], v9=[-9])
NUMBERS |= {"half": F32(0.5), "three": F32(3), "yes": np.array(True)}
NUMBERS = {name: np.asarray(value) for name, value in NUMBERS.items()}
# Each computes y from x[n, m]. s is the shape, n and m are its scalars, and nv and mv its parts.
SHAPE_ARITHMETIC = {
    "swap": "t = Concat <axis=0> (mv, nv) y = Reshape (x, t)",
    "minus one": "t = Concat <axis=0> (m1, v1, nv) y = Reshape (x, t)",
    "product": "t = ReduceProd (s) y = Reshape (x, t)",
    "range": "r = Range (i1, m, i2) y = Gather <axis=1> (x, r)",
    "float range": "f = Cast <to=1> (m) y = Range (half, f, half)",
    "torch's expand": """t = Concat <axis=0> (v2, m1, mv) e = Equal (t, m1) k = Shape (t)
        o = ConstantOfShape <value=int64[1] {1}> (k) w = Where (e, o, t) y = Expand (x, w)""",
    "halve": "h = Div (mv, v2) y = Slice (x, h, most, v1)",
    "toward zero": "d = Add (mv, v9) h = Div (d, v2) e = Add (h, mv) y = Slice (x, v0, e, v1)",
    "remainder": "h = Mod (s, v2) y = ConstantOfShape (h)",
    "through floats": """f = Cast <to=1> (s) g = Mul (f, half) h = Floor (g) t = Cast <to=7> (h)
        y = ConstantOfShape (t)""",
    "ceiling": """f = Cast <to=1> (s) g = Div (f, three) h = Ceil (g) t = Cast <to=7> (h)
        y = ConstantOfShape (t)""",
    "least": "t = Min (nv, mv) y = Slice (x, v0, t, v1)",
    "to the end": "h = Slice (x, v0, most32, v1) y = Add (x, h)",
    "backwards": "y = Slice (x, m3, least, v1, m1)",
    "size as a number": "k = Size (x) f = Cast <to=1> (k) y = Div (x, f)",
    "pad": "d = Sub (mv, v2) p = Concat <axis=0> (v0, d, nv, v1) y = Pad (x, p)",
    "tile": "t = Concat <axis=0> (mv, v2) y = Tile (x, t)",
    "split": "z = Concat <axis=1> (x, x, x) a, y = Split <axis=1, num_outputs=2> (z)",
    "top": "y, places = TopK <largest=0> (x, mv)",
    "if on a size": """c = Greater (n, m) y = If (c) <
        then_branch = a () => (float[n, m] p) { p = Neg (x) },
        else_branch = b () => (float[n, m] q) { q = Exp (x) }>""",
    "loop over a size": """z = ReduceSum <keepdims=0> (x, v0) last, y = Loop (n, yes, z) <
        body = b (int64 i, bool c, float[m] h) => (bool d, float[m] k, float[m] o) {
            d = Identity (c) r = Gather (x, i) k = Mul (h, r) o = Tanh (k) }>""",
}


@pytest.mark.parametrize("case", SHAPE_ARITHMETIC)
def test_shape_arithmetic_compiles_once_for_every_size(case, backend, rng):
    text = """(float[n, m] x) => (y) { s = Shape (x) n = Gather (s, i0) m = Gather (s, i1)
        nv = Unsqueeze (n, v0) mv = Slice (s, v1, v2) %s }"""
    model = parse(text % SHAPE_ARITHMETIC[case], **NUMBERS)
    function = compiled(model, backend)
    for shape in [(1, 1), (2, 5), (7, 2), (4, 12)]:
        assert_agree(function, model, rng.standard_normal(shape, F32))


def test_a_size_that_floats_would_round_is_refused():
    text = """(float[n] x) => (y) { s = Shape (x) f = Cast <to=1> (s) g = Mul (f, tenth)
        t = Cast <to=7> (g) y = ConstantOfShape (t) }"""
    model = parse(text, tenth=np.array(0.1, F32))
    with pytest.raises(NotImplementedError, match="named dimension, which `shapes` can fix"):
        load(model)
    assert load(model, shapes={"x": [30]}).outputs[0].shape == (3,)
    assert_agree(lambda x: Backend.run_model(model, [x], backend="numpy"), model, np.ones(30, F32))


def test_dimensions_of_any_spelling_and_none_get_names_of_their_own():
    names = ["batch size", "batch_size", "batch-size", "2*n+1", "lambda", "长度", None, None, "?"]
    x = helper.make_tensor_value_info("x:0", onnx.TensorProto.FLOAT, [*names, "batch size", -1])
    graph = helper.make_graph([], "g", [x], [x])
    shape = load(helper.make_model(graph)).inputs[0].shape
    assert shape[0] == shape[-2] == "batch_size"
    assert len(set(shape)) == len(shape) - 1
    assert all(gg.Input("x", [str(size)]).shape == (size,) for size in shape)


@pytest.mark.parametrize(
    "node",
    [
        "Add (a, b)",
        "Concat <axis=1> (a, b)",
        "Gemm <transA=1> (a, b)",
        'Einsum <equation="ij,ik"> (a, b)',
    ],
)
def test_sizes_with_different_names_are_matched_at_each_call(node, backend, rng):
    model = parse(f"(float[n, k] a, float[?, ?] b) => (y) {{ y = {node} }}")
    function = compiled(model, backend)
    assert_agree(function, model, *rng.standard_normal((2, 3, 4), F32))
    for other in [(2, 4), (4, 3)]:
        with pytest.raises(gg.GorgoError, match=r"ONNX \w+ y.*where .*b_0 = "):
            function(np.ones((3, 4), F32), np.ones(other, F32))


def test_backend_stretches_a_name_that_is_one():
    prepared = Backend.prepare(parse("(float[n] a, float[m] b) => (y) { y = Add (a, b) }"))
    assert_array_equal(prepared.run([F32([1, 2]), F32([10])])["y"], [11, 12])


def test_squeeze_without_axes_checks_that_no_name_is_one():
    function = compiled(parse("(float[n, 1] x) => (y) { y = Squeeze (x) }"))
    assert function(np.ones((3, 1), F32))[0].shape == (3,)
    with pytest.raises(gg.GorgoError, match="Squeeze would drop n"):
        function(np.ones((1, 1), F32))


def test_constants_fix_an_input_that_is_a_shape():
    model = parse("(float[6] x, int64[2] shape) => (y) { y = Reshape (x, shape) }")
    with pytest.raises(NotImplementedError, match=r"Reshape 'y'.*the input 'shape'.*constants"):
        load(model)
    loaded = load(model, constants={"shape": [3, 2]})
    assert ([x.name for x in loaded.inputs], loaded.outputs[0].shape) == (["x"], (3, 2))
    prepared = Backend.prepare(model, backend="numpy")
    for shape in [(3, 2), (1, 6), (3, 2)]:
        assert prepared.run({"x": np.ones(6, F32), "shape": shape})[0].shape == shape
    assert prepared.fixed == {"shape"}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"constants": {"z": 1}}, gg.ArgumentError),
        ({"constants": [1]}, gg.ArgumentError),
        ({"constants": {"x": [1, 2, 3]}}, gg.ShapeError),
        ({"constants": {"x": [0.5, 1]}}, gg.DTypeError),
        ({"shapes": {"x": [3]}}, gg.ShapeError),
        ({"trainable": ["w"]}, gg.ArgumentError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        load(parse("(int64[2] x) => (y) { y = Neg (x) }"), **options)


@pytest.mark.parametrize(("opset", "expected"), [(7, 0.25), (11, 0.25), (13, 0.5)])
def test_softmax_has_its_own_opset_s_meaning(opset, expected, backend):
    model = parse("(float[n, 2, 2] x) => (y) { y = Softmax <axis=1> (x) }", opset)
    function = compiled(model, backend)
    for offset in (0, 10_000):
        assert_array_equal(function(np.full((1, 2, 2), offset))[0], np.full((1, 2, 2), expected))


@pytest.mark.parametrize(
    ("node", "x", "expected"),
    [
        ('MaxPool <kernel_shape=[2], auto_pad="SAME_UPPER">', [-3, -1, -2], [-1, -1, -2]),
        ('MaxPool <kernel_shape=[2], auto_pad="SAME_LOWER">', [-3, -1, -2], [-3, -1, -1]),
        (
            "AveragePool <kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>",
            [2, 4, 6],
            [3, 6],
        ),
    ],
)
def test_pools_at_the_edges(node, x, expected, backend):
    model = parse(f"(float[1, 1, 3] x) => (y) {{ y = {node} (x) }}")
    assert_array_equal(compiled(model, backend)([[x]])[0], [[expected]])


OLD_FORMS = [
    "Clip <min=-0.5, max=0.25> (x)",
    "Slice <starts=[1, -2], ends=[100, -1], axes=[2, 0]> (x)",
    'Pad <pads=[0, 1, 0, 0, 0, 2], mode="reflect"> (x)',
    "Pad <pads=[1, 0, -1, 0, 0, 2], value=3.0> (x)",
    "ReduceLogSumExp <axes=[0, 2], keepdims=0> (x)",
    "Unsqueeze <axes=[4, 0]> (x)",
    "Hardmax <axis=1> (x)",
    "LogSoftmax (x)",
    "HardSigmoid <alpha=0.7> (x)",
    "Dropout <ratio=0.3> (x)",
]


@pytest.mark.parametrize("node", OLD_FORMS)
def test_the_oldest_opset(node, rng):
    model = parse(f"(float[a, b, c] x) => (y) {{ y = {node} }}", 7)
    assert_agree(compiled(model), model, rng.standard_normal((2, 3, 4), F32))


HALVING = """(float[2] x, int64 most) => (y, turns) { y, turns = Loop (%s, yes, x, i0) <
    body = b (int64 i, bool c, float[2] h, int64 t) => (bool d, float[2] k, int64 u) {
        k = Mul (h, half) u = Add (i, i1) top = ReduceMax <keepdims=0> (k) d = Greater (top, three)
    }> }"""


@pytest.mark.parametrize("limit", ['""', "most", "i3", "i0"])
def test_a_loop_that_stops_on_data(limit, backend):
    model = parse(
        HALVING % limit, **{k: NUMBERS[k] for k in ("yes", "half", "three", "i0", "i1", "i3")}
    )
    function = compiled(model, backend)
    for start, most in [(1, 5), (10, 5), (1000, 5), (1000, 0)]:
        assert_agree(function, model, F32([start, 1]), np.array(most))


def test_a_bounded_loop_has_a_gradient(backend):
    model = load(parse(HALVING % "i3", **NUMBERS), constants={"most": 0})
    slope = gg.compile(
        model.inputs, gg.grad(gg.sum(model.outputs[0]), model.inputs[0]), backend=backend
    )
    assert [slope([start, 1])[0] for start in (1, 10, 1000)] == [0.5, 0.25, 0.125]


def test_a_long_loop_stays_rolled():
    text = """(float[2] x) => (y) { y = Loop (many, "", x) <
        body = b (int64 i, bool c, float[2] h) => (bool d, float[2] k) {
            d = Identity (c) k = Sin (h) }> }"""
    model = parse(text, **ints(many=5000))
    loaded = load(model)
    assert len(gg.lower(loaded.inputs, loaded.outputs)) < 10
    assert_allclose(compiled(model)([1, 1])[0], 0.024476445152701327, rtol=1e-4)


def test_a_loop_whose_state_grows_is_unrolled(backend, rng):
    text = """(float[n] x) => (y, z) { e = SequenceEmpty () y, s = Loop (i3, yes, x, e) <
        body = b (int64 i, bool c, float[?] h, seq(float[?]) t) => (bool d, k, u) {
            d = Identity (c) g = Sin (h) k = Concat <axis=0> (h, g) u = SequenceInsert (t, g) }>
        r = SequenceErase (s, i1) z = ConcatFromSequence <axis=0> (r) }"""
    model = parse(text, **NUMBERS)
    assert_agree(compiled(model, backend), model, rng.standard_normal(3, F32))


def test_scan_along_other_axes_and_backwards(backend, rng):
    text = """(float[n] h, float[n, t] a, float[u, n] b) => (last, ys) { last, ys = Scan (h, a, b) <
        num_scan_inputs=2, scan_input_axes=[1, 0], scan_input_directions=[1, 0],
        scan_output_axes=[-1], scan_output_directions=[1],
        body = f (float[n] s, float[n] p, float[n] q) => (float[n] k, float[n] o) {
            m = Mul (s, p) k = Add (m, q) o = Add (k, h) }> }"""
    model = parse(text)
    arrays = [rng.standard_normal(shape, F32) for shape in [3, (3, 5), (5, 3)]]
    assert_agree(compiled(model, backend), model, *arrays)


def test_if_runs_one_branch_and_differing_shapes_need_a_fixed_condition(backend):
    text = """(bool c, float[2] x, int64 i) => (y) { y = If (c) <
        then_branch = a () => (p) { p = Gather (x, i) }, else_branch = b () => (q) { q = %s }> }"""
    function = compiled(parse(text % "ReduceSum <keepdims=0> (x)"), backend)
    assert [function(True, [3, 4], 1)[0], function(False, [3, 4], 99)[0]] == [4, 7]
    (refusal,) = unsupported(parse(text % "Neg (x)"))
    assert (refusal.op, refusal.constants) == ("If", ("c",))


def test_local_functions_take_attributes_and_call_each_other(rng):
    text = """(float[n] x) => (y) { h = local.Twice <slope=0.5> (x) y = local.Twice (h) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope: float = 0.1> (a) => (c) { b = local.Once <k: float = @slope> (a) c = Neg (b) }
        <domain: "local", opset_import: ["": 18]>
        Once <k> (a) => (c) { c = LeakyRelu <alpha: float = @k> (a) }"""
    assert_allclose(compiled(parse(text))([-4, 4])[0], [-2, 0.4])


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters_with_repeated_indices(reduction, backend, rng):
    text = f"""(double[n, 3] x, int64[k, 1] i, double[k, 3] u) => (y) {{
        y = ScatterND <reduction="{reduction}"> (x, i, u) }}"""
    x, i, u = (
        rng.standard_normal((4, 3)),
        np.array([[2], [0], [-2], [2]]),
        rng.standard_normal((4, 3)),
    )
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    expected = x.copy()
    for (row,), update in zip(i, u, strict=True):
        expected[row] = combine.get(reduction, lambda _, new: new)(expected[row], update)
    model = load(parse(text))
    assert_allclose(gg.compile(model.inputs, model.outputs[0], backend=backend)(x, i, u), expected)
    wrt = [model.inputs[0], model.inputs[2]]
    gg.check_grad(gg.sum(gg.sin(model.outputs[0])), wrt, {"x": x, "i": i, "u": u})


def test_data_dependent_shapes_are_taken_on_constants():
    text = """(float[4] x) => (a, b, c, d, e, f) { a = NonZero (k) b = Compress (x, keep)
        c, d, e, f = Unique <sorted=0> (k) }"""
    model = parse(text, k=F32([2, 0, 2, 1]), keep=np.array([True, False, True]))
    assert_agree(compiled(model), model, F32([5, 6, 7, 8]))


def test_random_ops_draw_anew_at_each_call():
    text = """(float[n] x) => (a, b) { a = RandomNormalLike <mean=3.0, scale=2.0, seed=1.0> (x)
        b = Bernoulli <seed=2.0> (x) }"""
    function = compiled(parse(text))
    (normal, hits), (again, _) = (function(np.full(4000, 0.25)) for _ in range(2))
    assert normal.dtype == hits.dtype == F32
    assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.15)  # 5 standard errors
    assert set(hits) == {0, 1}
    assert not np.array_equal(normal, again)


def network(rng):
    text = """(float[n, 3] x) => (y) { h = Gemm (x, w, b) k = BatchNormalization (h, g, b, mu, var)
        e = Add (k, eps) y = Reshape (e, flat) }"""
    vectors = {name: rng.uniform(1, 2, 2).astype(F32) for name in ("b", "g", "mu", "var", "unused")}
    weights = {"w": rng.standard_normal((3, 2), F32), "eps": np.array(0.5, F32), **vectors}
    return parse(text, **weights, **ints(flat=[-1]))


def test_weights_are_trainable_but_statistics_and_scalars_are_not(backend, rng):
    proto = network(rng)
    assert load(proto).params == gg.params(load(proto).outputs) == []
    assert [p.name for p in load(proto, trainable=["eps"]).params] == ["eps"]
    model = load(proto, trainable=True)
    assert [p.name for p in model.params] == ["w", "b", "g"]
    loss = gg.mean(model.outputs[0] ** 2)
    updates = gg.optim.adam(loss, model.params, lr=0.1)
    step, x = (
        gg.compile(model.inputs, loss, updates, backend=backend),
        rng.standard_normal((5, 3), F32),
    )
    losses = [step(x) for _ in range(50)]
    assert_allclose(losses[0], np.mean(reference(proto, x)[0] ** 2), rtol=1e-5)
    assert losses[-1] < 0.1 * losses[0]


def test_an_imported_model_is_an_ordinary_graph(rng, tmp_path):
    proto = parse("(float[n] a, float[m] b) => (y) { s = Mul (a, b) y = Softmax (s) }")
    model, (a, b) = load(proto), rng.standard_normal((2, 4), F32)
    gg.save(gg.compile(model.inputs, model.outputs, backend="numpy"), tmp_path / "model.gorgo")
    assert_agree(gg.load(tmp_path / "model.gorgo", backend="numpy"), proto, a, b)
    assert "Softmax" in gg.draw(model.outputs)
    assert repr(model) == "<Model (a: float32[n], b: float32[m]) -> (y: float32[m]), 0 params>"


def test_one_error_lists_everything_that_is_unsupported():
    text = """(float[2, 2] x, float16[2] h, seq(float[2]) s, bool c) => (y) {
        [first] a = com.acme.Fused (x)
        [second] b = Cast <to=10> (a)
        [third] d = Relu <sharpness=2> (a)
        [fourth] e = NonZero (x)
        [fifth] f = Multinomial (x)
        [sixth] g = Pad <mode="mirror"> (x, pads)
        y = If (c) <then_branch = t () => (p) { [seventh] p = Multinomial (a) },
                    else_branch = u () => (q) { [eighth] q = Invented (x) }> }"""
    model = parse(text, **ints(pads=[0, 1, 0, 1]), words=np.array(["a"], object))
    names = "h s words first second third fourth fifth sixth seventh eighth"
    assert [refusal.name for refusal in unsupported(model)] == names.split()
    with pytest.raises(NotImplementedError) as caught:
        load(model)
    for part in ["float16", "sharpness", "mirror", "com.acme", "Multinomial 'fifth', 'seventh'"]:
        assert part in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_nodes_after_a_refused_one_are_still_examined():
    text = """(float[2, 2] x) => (y) { a = Multinomial (x) y = Pad <mode="mirror"> (a, pads) }"""
    assert [r.op for r in unsupported(parse(text, **ints(pads=[0] * 4)))] == ["Multinomial", "Pad"]


@pytest.mark.parametrize(("opset", "why"), [(6, "too old"), (999, "newer than")])
def test_opsets_out_of_range(opset, why):
    with pytest.raises(NotImplementedError, match=why):
        load(parse("(float[2] x) => (y) { y = Add (x, x) }", opset))


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("y = Add (x, z)", gg.FormatError, "Add 'y' reads 'z'"),
        ("z = Neg (x)", gg.FormatError, "an output reads 'y'"),
        ("y = Add (x)", gg.FormatError, "Add 'y': it has 1 input"),
        ("y = Add (x, i1)", gg.FormatError, "one dtype, not float32 and int64"),
        ("y = Concat (x, x)", gg.FormatError, "needs the attribute axis"),
        ("y = Cast <to=999> (x)", gg.FormatError, "999"),
        ("y = Reshape (x, v2)", gg.ShapeError, "Reshape 'y'.*do not fill"),
        ("y = Softmax <axis=4> (x)", gg.AxisError, "Softmax 'y'.*no axis 4"),
        ("y = Gather (x, i3)", gg.IndexingError, "Gather 'y'.*index 3"),
        ("y = EyeLike (x)", gg.FormatError, r"EyeLike 'y' is not valid on float32\[3\]"),
        (
            'y = local.F (x) } <domain: "local"> F (a) => (b) { b = local.F (a)',
            gg.FormatError,
            "recurse",
        ),
    ],
)
def test_an_invalid_model_s_error_names_the_node(nodes, error, message):
    with pytest.raises(error, match=message):
        load(parse(f"(float[3] x) => (y) {{ {nodes} }}", **NUMBERS))


def test_every_kind_of_source(rng, tmp_path):
    proto, path, x = network(rng), tmp_path / "model.onnx", np.ones((2, 3), F32)
    data = proto.SerializeToString()
    path.write_bytes(data)
    for source in [proto, path, str(path), data, io.BytesIO(data)]:
        assert_agree(compiled(source), proto, x)
    assert proto.SerializeToString() == data
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent.onnx")
    with pytest.raises(gg.ArgumentError):
        load(proto.graph)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"PK\x03\x04", "zip archive"),
        (b"some plain text", "not an ONNX model"),
    ],
)
def test_other_kinds_of_file(data, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(gg.FormatError, match=f"model.onnx.*{message}"):
        load(tmp_path / "model.onnx")


def test_a_file_cut_anywhere_is_said_to_be_truncated(rng):
    proto = network(rng)
    del proto.opset_import[1:]
    data = proto.SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(gg.FormatError, match="truncated"):
            load(data[:length])


def test_a_tensor_with_too_few_bytes(rng):
    proto = network(rng)
    proto.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(gg.FormatError, match=r"tensor 'w'.*damaged"):
        load(proto)


def test_sparse_initializers():
    model = parse("(float[2, 2] x) => (y) { y = Add (x, w) }")
    parts = numpy_helper.from_array(F32([5, 7]), "w"), numpy_helper.from_array(np.array([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert_array_equal(compiled(model)(np.ones((2, 2)))[0], [[1, 6], [8, 1]])


@pytest.fixture
def external(rng, tmp_path):
    """A model whose weights are in a file below it, and a way to point it to another."""
    path = tmp_path / "model" / "model.onnx"
    (path.parent / "data").mkdir(parents=True)
    proto = network(rng)
    expected = reference(proto, np.ones((2, 3), F32))
    onnx.save(proto, path, save_as_external_data=True, location="data/weights", size_threshold=0)

    def point_to(location):
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = str(location)
        path.write_bytes(proto.SerializeToString())

    return path, expected, point_to


def test_external_data(external):
    path, expected, _ = external
    function, weights = compiled(path), path.parent / "data" / "weights"
    with pytest.raises(gg.FormatError, match="by its path"):
        load(path.read_bytes())
    weights.write_bytes(weights.read_bytes()[:10])
    assert_allclose(function(np.ones((2, 3))), expected, rtol=1e-5)
    with pytest.raises(gg.FormatError, match="truncated"):
        load(path)
    weights.unlink()
    with pytest.raises(gg.FormatError, match="missing"):
        load(path)


def test_external_data_is_read_only_from_under_the_model_s_folder(external):
    path, _, point_to = external
    outside = (path.parent / "data" / "weights").rename(path.parent.parent / "weights")
    (path.parent / "link").symlink_to(outside)
    for location in ["../weights", "data/../../weights", outside, "link"]:
        point_to(location)
        with pytest.raises(gg.FormatError, match="outside the model's folder"):
            load(path)


def test_a_model_and_its_data_may_both_be_links_into_one_folder(external, tmp_path):
    path, expected, _ = external
    snapshot = tmp_path / "snapshot"
    (snapshot / "data").mkdir(parents=True)
    for name in ("model.onnx", "data/weights"):
        (snapshot / name).symlink_to(path.parent / name)
    assert_allclose(compiled(snapshot / "model.onnx")(np.ones((2, 3))), expected, rtol=1e-5)


def test_a_missing_onnx_package_names_the_extra():
    code = "import sys; sys.modules['onnx'] = None; import gorgo.onnx"
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "`onnx` extra" in run.stderr.splitlines()[-1]


def test_run_node_and_devices():
    node = helper.make_node("TopK", ["x", "k"], ["values", "places"])
    values, places = Backend.run_node(node, [F32([1, 3, 2]), [2]], backend="numpy")
    assert (values.tolist(), places.tolist()) == ([3, 2], [1, 2])
    assert Backend.supports_device("CPU")
    assert not Backend.supports_device("CUDA")


@pytest.fixture(scope="module")
def minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:  # the client's errors for an absent network differ by version
        pytest.skip(f"the model cannot be downloaded: {error}")


def test_minilm_compiles_once_and_matches_onnxruntime(minilm, backend, rng):
    function = compiled(minilm, backend)
    for batch, length in [(1, 1), (3, 7), (2, 33)]:
        ids = rng.integers(1000, 30_000, (batch, length))
        mask = (np.arange(length) <= rng.integers(length, size=(batch, 1))).astype(np.int64)
        (found,), (expected,) = function(ids, mask, 0 * ids), reference(minilm, ids, mask, 0 * ids)
        assert_allclose(found, expected, rtol=0, atol=1e-5 * abs(expected).max(), strict=True)
    with pytest.raises(gg.ShapeError, match="sequence_length = 513"):
        function(*np.zeros((3, 1, 513), np.int64))


def test_sentence_embeddings(minilm, tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "sentence_embeddings.py"))
    found = example["main"](steps=3, out=tmp_path)
    assert found["similarity"][0, 1] > 0.4 > 0.2 > found["similarity"][0, 2]
    assert found["losses"][-1] < 0.5 * found["losses"][0]
