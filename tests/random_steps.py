"""The steps that random graphs are made of. Each gives an expression's text, to apply to `x`.

A step may give nonsense: what gorgo refuses is dropped. Only exact values (see `rounding`) reach an
op that jumps, and a kink in a loose value hides from gradients, so rounding never picks a side.
"""

from gorgo.graph.dims import Dim

DTYPES = [
    *["float32", "float64"] * 6,
    *["bool", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["complex64", "complex128"],
]
SMOOTH = (
    "gg.exp({})|gg.tanh({})|gg.sin({})|gg.cos({})|gg.sigmoid({})|gg.expm1({})|gg.arctan({})|"
    "gg.log(1 + {0} * {0})|gg.sqrt({0} * {0} + 0.5)|1 / (1 + gg.exp(-{}))|gg.log(1 + gg.exp({}))|"
    "{} ** 2|{} ** 3|({0} * {0} + 1) ** -0.5|({0} * {0} + 1) ** 0.3|gg.arcsinh({})"
)
LINEAR = "-{}|{} * 1|{} + 0|{} / 4|2 - {}|{} * 0.3|{}.real|{}.imag|{}.conj()|gg.stop_gradient({})"
JUMPING = (
    "{} < {}|{} >= {}|{} == {}|{} != {}|{} // {}|{} % {}|gg.div_no_nan({}, {})|{} / {}|{} & {}|"
    "{} ^ {}|gg.logical_or({}, {})|gg.floor({})|gg.rint({})|gg.sign({})|gg.isnan({})|~{}|{} > 0"
)
STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def text(size):
    return (
        f"gg.Input('_', {size!r}).shape[0]"
        if isinstance(size, Dim) and not size.name
        else (f"gg.Dim({size!r})" if isinstance(size, Dim) else str(size))
    )


def _one_of(g, options):
    return g.rng.choice(options.split("|"))


def _axes(g, x):
    axes = tuple(axis for axis in range(x.ndim) if g.rng.random() < 0.5)
    return g.rng.choice([None, axes, -1, -1, 0, _axis(g, x)])


def _axis(g, x):
    return g.rng.randrange(max(x.ndim, 1))


def _kinked(expression, *operands):
    return f"gg.stop_gradient({expression})" if any(x.loose for x in operands) else expression


@step(5)
def smooth(g, x):
    return _one_of(g, SMOOTH).format(x) if x.real else None


@step(2)
def linear(g, x):
    return _one_of(g, LINEAR).format(x)


@step(10)
def arithmetic(g, x):
    y = g.partner(x.shape, x.dtype)
    options = "{} + {}|{} - {}|{} * {}|{} * {}|gg.squared_difference({}, {})"
    if x.real and y.real and g.rng.random() < 0.2:
        options = "{0} / (1.5 + {1} * {1})|gg.logaddexp({}, {})"
    return _one_of(g, options).format(*g.rng.sample([x, y], 2))


@step(3)
def kink(g, x):
    y = g.partner(x.shape, x.dtype)
    options = "abs({})|gg.maximum({}, {})|gg.minimum({}, {})|gg.maximum({}, 0)|gg.clip({}, -1, 1)"
    return _kinked(_one_of(g, options).format(x, y), x, y)


@step(4)
def jump(g, x):
    y = g.partner(x.shape, x.dtype, exact=True)
    return _one_of(g, JUMPING).format(x, y) if x.real and y.real and not x.loose else None


@step(3)
def choose(g, x):
    test, y = g.partner(x.shape, "bool", exact=True), g.partner(x.shape, x.dtype)
    condition = test if test.dtype == "bool" else f"{test} > 0"
    return f"gg.where({condition}, {x}, {g.rng.choice([y, y, 0, -1.5])})"


@step(3)
def cast(g, x):
    dtype = g.rng.choice(DTYPES)
    return f"{x}.astype({dtype!r})" if dtype[0] in "fc" or not x.loose else None


@step(8)
def reduce(g, x):
    op = _one_of(g, "sum|sum|sum|sum|mean|max|max|min|var|logsumexp|argmax|argmin|any|all|prod")
    if x.loose and op in ("argmax", "argmin", "any", "all"):
        return None
    if op == "prod" and x.dtype.kind in "fc" and g.elements(x.shape) > 24:
        return None  # a long product underflows in one order and not in another
    expression = f"gg.{op}({x}, {_axes(g, x)}, keepdims={g.rng.random() < 0.5})"
    return _kinked(expression, x) if op in ("max", "min") else expression


@step(4)
def normalise(g, x):
    options = (
        "gg.softmax({0}, {1})|gg.log_softmax({0}, {1})|gg.log(gg.softmax({0}, {1}))|"
        "gg.exp({0}) / gg.sum(gg.exp({0}), {1}, keepdims=True)|gg.log(gg.sum(gg.exp({0}), {1}))|"
        "{0} - gg.mean({0}, {1}, keepdims=True)|{0} * gg.sum({0}, {1}, keepdims=True)"
    )
    return _one_of(g, options).format(x, _axes(g, x)) if x.real else None


@step(1)
def running(g, x):
    return f"gg.cumsum({x}, {_axis(g, x)})"


@step(3)
def transpose(g, x):
    return f"gg.transpose({x}, {g.rng.sample(range(x.ndim), x.ndim)})" if x.ndim > 1 else None


@step(4)
def reshape(g, x):
    shape, at = list(x.shape), _axis(g, x)
    match g.rng.randrange(5):
        case 0 if x.ndim > 1:
            shape[at : at + 2] = [-1]
        case 1 if shape and isinstance(shape[at], int):
            factor = g.rng.choice([k for k in range(1, 18) if shape[at] % k == 0])
            shape[at : at + 1] = g.rng.sample([factor, shape[at] // factor], 2)
        case 2:
            g.rng.shuffle(shape)
        case 3:
            shape = [size for size in shape if size != 1]
        case _:
            shape.insert(g.rng.randint(0, x.ndim), 1)
    return f"{x}.reshape({tuple(shape)})"


@step(2)
def broadcast(g, x):
    shape = [g.size() if size == 1 else size for size in x.shape]
    return f"gg.broadcast_to({x}, {(*g.shape(g.rng.randrange(2)), *shape)})"


def _key(g, x):
    parts = ":|:|:|1:|:-1|::-1|::2|1::3|2:5|-3:|-2::-2|:1|0|-1|1|None, :"
    return ", ".join(_one_of(g, parts) for _ in x.shape) or "None"


@step(4)
def slices(g, x):
    return f"{x}[{_key(g, x)}]"


@step(3)
def join(g, x):
    if not x.ndim or g.rng.random() < 0.3:
        return f"gg.stack([{x}, {g.like(x.shape, x.dtype)}], {g.rng.randint(0, x.ndim)})"
    at = _axis(g, x)
    shapes = [(*x.shape[:at], g.size(), *x.shape[at + 1 :]) for _ in range(g.rng.randint(1, 2))]
    pieces = [x, *(g.like(g.rng.choice([shape, x.shape]), x.dtype) for shape in shapes)]
    return f"gg.concatenate({g.rng.sample(pieces, len(pieces))}, {at})"


def _indices(g, x):
    shape, at = g.shape(g.rng.choice([0, 1, 1, 1, 2])), _axis(g, x)
    chosen = {at, _axis(g, x)} if g.rng.random() < 0.3 else {at}
    parts = [":"] * x.ndim
    for axis in chosen if x.ndim else ():
        length = text(x.shape[axis])
        index = g.leaf(shape, g.rng.choice(["int64", "int32"]))
        parts[axis] = f"{index} * 37 % {length}" + g.rng.choice(["", f" - {length}"])
    return ", ".join(parts) or "None"


@step(3)
def gather(g, x):
    return f"{x}[{_indices(g, x)}]"


@step(3)
def scatter(g, x):
    key = g.rng.choice([_indices, _indices, _key])(g, x)
    values = g.partner(g.evaluated(f"{x}[{key}]").shape, x.dtype)
    return f"{x}.at[{key}].{_one_of(g, 'add|set')}({values})"


@step(6)
def matmul(g, x):
    if not x.ndim:
        return None
    batch = g.rng.choice([(), x.shape[:-2], g.shape(1) if x.ndim < 3 else ()])
    depth = x.shape[-1]
    match g.rng.randrange(6):
        case 0:
            return f"{x} @ {g.like((depth,), x.dtype)}"
        case 1:
            return f"{x} @ {g.like((*batch, g.size(), depth), x.dtype)}.mT"
        case 2:
            return f"{g.like((*g.shape(g.rng.randrange(2)), x.shape[-2:][0]), x.dtype)} @ {x}"
        case 3 if x.ndim > 1:
            return f"{x}.mT @ {g.like(x.shape, x.dtype)}"
    return f"{x} @ {g.like((*batch, depth, g.size()), x.dtype)}"


def _fitted_to(g, x, y):
    """An expression of x's type that depends on both."""
    y = y if y.shape == x.shape else f"gg.mean({y})"
    return f"({x} * 0.5 + {y})"


@step(2)
def scan(g, x):
    if x.dtype.kind != "f" or g.depth > 1:
        return None
    length = g.rng.choice(
        [0, 1, 2, 3, 5, 9, *[size for size in g.sizes if g.elements([size]) < 20]]
    )
    xs = g.like((length, *g.rng.choice([x.shape, x.shape[-1:], ()])), x.dtype)
    body = g.nested()
    carry = body.stand_in(x.shape, x.dtype, loose=True)
    item = body.stand_in(xs.shape[1:], xs.dtype, xs.loose)
    body.add(f"{carry} {_one_of(g, '+|*')} {item}")
    last = body.grow(g.rng.randint(0, 4))
    new = f"gg.tanh({_fitted_to(g, carry, last)}.real).astype({str(x.dtype)!r})"
    function = body.function([carry, item], f"{new}, {body.pick()}")
    both = g.define(f"gg.scan({function}, {x}, {xs}, reverse={g.rng.random() < 0.2})")
    if g.rng.random() < 0.5:
        g.add(f"{both}[{g.rng.randrange(2)}]")
    return f"{both}[{g.rng.randrange(2)}]"


@step(1)
def cond(g, x):
    if g.depth > 1:
        return None
    test, branches = g.leaf((), "bool"), []
    for _ in range(2):
        body = g.nested()
        body.add(f"+{x}")
        last = body.grow(g.rng.randint(0, 3))
        branches.append(body.function([], g.rng.choice([_fitted_to(g, x, last)] * 4 + [x])))
    return f"gg.cond({test}, {', '.join(branches)})"


@step(2)
def gradient(g, x):
    variables = g.variables(x)
    if not variables or x.dtype.kind not in "fc":
        return None
    variable = g.rng.choice(variables)
    if g.rng.random() < 0.2:
        return f"gg.jvp({x}, {variable}, {g.leaf(variable.shape, variable.dtype)})"
    return f"gg.grad({loss(g, x)}, {variable})"


def loss(g, x):
    return f"gg.sum({x} * {g.rng.choice([x, g.leaf(x.shape[-1:], x.dtype), 1])}).real"
