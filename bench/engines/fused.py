"""Our NumPy step, with `sg.fuse` around the loss."""

from functools import partial

import sparse_grad as sg
from bench.engines import ours

VERSION = ""
model = partial(ours.model, wrap=sg.fuse)
