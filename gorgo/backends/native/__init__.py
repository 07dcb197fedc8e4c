"""The native backend: fused kernels in generated C, run by a tape loop in C."""

from gorgo.backends.native import linear as linear, running as running, sorting as sorting
from gorgo.backends.native.runner import NativeRunner as NativeRunner
