"""NumPy's less common functions, made of other ops. `gorgo` loads them on first use."""

from gorgo.routines import (
    differences,
    editing,
    floating,
    histograms,
    inspection,
    integers,
    making,
    mapping,
    nan_statistics,
    polynomials,
    rearranging,
    selection,
    sets,
)
from gorgo.routines.differences import *
from gorgo.routines.editing import *
from gorgo.routines.floating import *
from gorgo.routines.histograms import *
from gorgo.routines.inspection import *
from gorgo.routines.integers import *
from gorgo.routines.making import *
from gorgo.routines.mapping import *
from gorgo.routines.nan_statistics import *
from gorgo.routines.polynomials import *
from gorgo.routines.rearranging import *
from gorgo.routines.selection import *
from gorgo.routines.sets import *

__all__: list[str] = []
__all__ += differences.__all__
__all__ += editing.__all__
__all__ += floating.__all__
__all__ += histograms.__all__
__all__ += inspection.__all__
__all__ += integers.__all__
__all__ += making.__all__
__all__ += mapping.__all__
__all__ += nan_statistics.__all__
__all__ += polynomials.__all__
__all__ += rearranging.__all__
__all__ += selection.__all__
__all__ += sets.__all__
