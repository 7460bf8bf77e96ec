"""What the tape is made of."""

from typing import Any

import numpy as np

# A value's place on the tape: (key, shape, dtype). It holds neither the value nor other nodes, so the tape
# keeps alive only what the rules need, and freeing it never recurses.
Node = tuple[int, tuple[int, ...], np.dtype[Any]]
# An entry says that the gradient at `source`, an op's result, flows through `pullback` to `target`:
#     op's name, source, target, pullback
# For a Joint, `target` is the nodes by argument position, and `source` a list if the result is a tuple.
# The four lie side by side in one flat list, since the garbage collector would visit a tuple for each entry
# again and again as the tape grows.
Tape = list[Any]
# The gradients on their way back, by node key: an Accumulator, or one gradient of the right shape and dtype.
Pending = dict[int, Any]
