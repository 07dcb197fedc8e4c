"""What the runner needs of OpenCL or CUDA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from gorgo.graph.dtypes import Array, DType

Command = Callable[[], object]  # puts work in the device's queue, and does not wait for it


class Place(NamedTuple):
    """A byte in a block of the device's memory."""

    memory: Any
    offset: int = 0

    def after(self, nbytes: int) -> Place:
        return Place(self.memory, self.offset + nbytes)


class Matrices(NamedTuple):
    """A batch of matrices. Strides are in elements."""

    place: Place
    batch_stride: int
    row_stride: int
    column_stride: int


class Product(NamedTuple):
    """`result = left @ right`, where `result`'s columns are adjacent."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    depth: int
    left: Matrices
    right: Matrices
    result: Matrices


class Limits(NamedTuple):
    """What a device can do, as far as kernels depend on it."""

    name: str
    threads: int  # in a group
    shared_bytes: int  # of a group's memory
    doubles: bool  # whether it has float64
    multiplies: bool  # whether it has a library of matrix products


class Driver(Protocol):
    """One device, with one queue that runs its work in order. Any thread may use it."""

    limits: Limits

    def in_use(self) -> AbstractContextManager[None]:
        """Surrounds every other method and command, and turns the driver's errors into ours."""

    def allocate(self, nbytes: int) -> Any:
        """A block of the device's memory, which is freed with its last reference."""

    def staging(self, nbytes: int) -> Array:
        """Bytes on the host that the device copies quickly."""

    def write(self, place: Place, array: Array) -> None:
        """Copy a C-ordered array in. One from `staging` must stay as it is until `finish`."""

    def read(self, place: Place, array: Array) -> None:
        """Wait for the queue, and fill a C-ordered array."""

    def finish(self) -> None:
        """Wait for the queue."""

    def compile(self, text: str, names: Sequence[str]) -> list[Any]:
        """The kernels of these names."""

    def launch(
        self, kernel: Any, groups: int, threads: int, arguments: Sequence[Place | int]
    ) -> Command:
        """The command that runs a kernel."""

    def copy(self, target: Place, source: Place, nbytes: int) -> Command:
        """The command that copies within the device."""

    def multiply(self, product: Product) -> Command | None:
        """The command that has the device's library compute a product, if it can."""

    def recorded(self, commands: Sequence[Command]) -> Command | None:
        """One command that does the work of many at less cost, if the device has such a thing."""
