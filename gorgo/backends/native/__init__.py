"""The native backend: fused kernels in generated C, run by a tape loop in C."""

from gorgo.backends.native import cumulative as cumulative, indexed as indexed, sort as sort
from gorgo.backends.native.runner import NativeRunner as NativeRunner
