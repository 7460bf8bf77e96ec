"""The kernels, compiled once for each instruction set.

They are one translation unit so that the inner loops inline. Callers have checked shapes, dtypes and
indices; index arrays are C-contiguous int64.
"""

include "tasks.pxi"
include "memory.pxi"
include "rows.pxi"
include "ids.pxi"
include "gather.pxi"
include "sorting.pxi"
include "grouping.pxi"
include "sums.pxi"
include "tallies.pxi"
include "segments.pxi"
include "products.pxi"
include "maxima.pxi"
include "formulas.pxi"
include "updates.pxi"
