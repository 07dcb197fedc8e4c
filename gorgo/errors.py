"""The errors that gorgo raises. Each is also the built-in that a caller would catch."""


class GorgoError(Exception):
    """The base of every error that gorgo raises."""


class GraphError(GorgoError, ValueError):
    """A graph or an option that makes no sense: a missing input, two things with one name."""


class ShapeError(GorgoError, ValueError):
    """Shapes that do not fit together."""


class DTypeError(GorgoError, TypeError):
    """A dtype that is unsupported, or that an operation does not take."""


class RangeError(DTypeError, OverflowError, ValueError):
    """An integer that does not fit the dtype it must take."""


class ArgumentError(GorgoError, TypeError):
    """The wrong number, names or kinds of arguments."""


class IndexingError(GorgoError, IndexError):
    """An index that is out of range or malformed."""


class AxisError(ShapeError, IndexError):
    """An axis that an array does not have."""


class NonFiniteError(GorgoError, FloatingPointError):
    """A NaN or an infinity, found under `check_finite=True`."""


class GradientError(GorgoError, AssertionError):
    """A derivative that `check_grad` finds to disagree with finite differences."""


class UnsupportedError(GorgoError, NotImplementedError):
    """Something meaningful that gorgo does not do."""


class BackendError(GorgoError, RuntimeError):
    """A backend or a tool that cannot be used on this machine."""


class NoCompilerError(BackendError):
    """Code that is not in the cache, on a machine where no C compiler works."""


class DeviceMemoryError(BackendError, MemoryError):
    """More memory than a GPU can give."""


class FormatError(GorgoError, ValueError):
    """A file that is damaged, of another kind, or from a newer version."""
