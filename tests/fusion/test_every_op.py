"""Every row of the op table, fusable or not, between lazy arrays and lazy gradients."""

import numpy as np

import sparse_grad as sg
from tests.fusion.programs import assert_close
from tests.ops import table, table_ops


def test_every_op_takes_lazy_values_and_gradients(passes):
    rng = np.random.default_rng(0)
    for row in table.ROWS + table_ops.ROWS:
        inputs, function, _ = row.draw(rng, np.float64)

        def loss(*xs, function=function):
            out = function(*(x * 1.0 for x in xs))
            outs = out if isinstance(out, list | tuple) else [out]
            return sum(np.sum(np.tanh(np.real(x) * 0.1)) for x in outs)

        wrt = range(len(inputs))
        (value, gradients), expected = (sg.value_and_grad(f, wrt)(*inputs) for f in (sg.fuse(loss), loss))
        for got, wanted in zip([value, *gradients], [expected[0], *expected[1]], strict=True):
            assert_close(got, wanted, 1e-11)
    assert len(passes) > len(table.ROWS)
