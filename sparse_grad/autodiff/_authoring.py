"""Everything that writing an op takes, in one place. `_recording` explains rules and pullbacks."""

from ._accumulate import densify
from ._dense import Scatter, assemble, cast, conj, select
from ._operand import is_traced, plain, resolve
from ._recording import keeps_sparse, no_gradient, primitive, record, record_joint, record_linear, rule_for
from ._registry import implements, registered
from ._traced_sparse import TracedSparse, is_sparse, key_of, make_sparse

__all__ = [
    "Scatter",
    "TracedSparse",
    "assemble",
    "cast",
    "conj",
    "densify",
    "implements",
    "is_sparse",
    "is_traced",
    "keeps_sparse",
    "key_of",
    "make_sparse",
    "no_gradient",
    "plain",
    "primitive",
    "record",
    "record_joint",
    "record_linear",
    "registered",
    "resolve",
    "rule_for",
    "select",
]
