"""Our own step without clipping or a loss scale, as the baseline of the step that has them."""

from bench.engines import ours

VERSION = ""
guarded_step = ours.step
