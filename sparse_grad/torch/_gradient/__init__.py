"""A table's gradient: `Rows`, and the two faces under which `weight.grad` shows them."""

from . import operators  # noqa: F401 (it gives RowGradient its operators)
