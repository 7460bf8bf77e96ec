"""What `sparse_grad` needs from `rowtensor` beyond its public names.

This is the only other door between the two packages, so that the files behind it can change freely. It is
not for users: it is outside the promise that programs keep working, and any release may change it.
"""

from . import _rules as rules
from ._base.checks import arguments_of, as_array, as_ids, as_int, as_values, checked_ids
from ._base.disk import Directory
from ._base.dtypes import accumulator, bfloat16, cast, finfo, is_floating, is_half, is_inexact
from ._base.extras import require
from ._base.memory import empty, zeros
from ._base.spare_rows import MOST_ROWS
from ._base.threads import join_openmp_team, share_cores
from ._base.warnings import WARNED_BYTES, DensifyWarning, warn_of_dense_cost
from ._kernels import (
    Addition,
    Opcode,
    Update,
    apply_updates,
    can_change,
    is_held,
    locked,
    short_addition,
    uninterrupted,
)
from ._keyed.growing_store import GrowingState
from ._keyed.key_index import distinct
from ._keyed.keys import as_keys, owners_of
from ._keyed.store import (
    KEYED_INIT,
    MAX_CANDIDATES,
    MAX_ROWS,
    MIN_COUNT,
    NO_ROW,
    STORE_TYPES,
    KeyedStore,
    new_allocator,
    no_rows,
)
from ._keyed.tenancy import Claim
from ._lookups.bag import check_bag, planned_bag
from ._lookups.lookup import LookupPlan, plan_lookup, planned_lookup
from ._lookups.lookup import resolve as resolve_ids
from ._lookups.segments import SegmentPlan, planned_segments
from ._moved import publish
from ._programs.blocks import SCRATCH, BlockProgram, Place
from ._programs.factors import BestItems, RowLists, Sketch, best_of_draws, solve_rows
from ._programs.layers import add_bias, column_sums, where_positive, worth_a_pass
from ._rules import Rule
from ._sparse.elementwise import common_dtype
from ._sparse.entries import Entries
from ._sparse.measure import Measure, measure
from ._sparse.moments import Moment
from ._sparse.running_sum import RunningSum
from ._sparse.tensors import entries_of, from_entries
from ._table.backlog import EarlyReads
from ._table.step import Step
from ._table.store import (
    PLAIN,
    Layout,
    RowState,
    RowStore,
    Shard,
    as_store,
    logging_reads,
    unreplicated_stores,
)
from ._table.stored_array import StoredArray, stored_rows, stored_state

__all__ = [
    "KEYED_INIT",
    "MAX_CANDIDATES",
    "MAX_ROWS",
    "MIN_COUNT",
    "MOST_ROWS",
    "NO_ROW",
    "PLAIN",
    "SCRATCH",
    "STORE_TYPES",
    "WARNED_BYTES",
    "Addition",
    "BestItems",
    "BlockProgram",
    "Claim",
    "DensifyWarning",
    "Directory",
    "EarlyReads",
    "Entries",
    "GrowingState",
    "KeyedStore",
    "Layout",
    "LookupPlan",
    "Measure",
    "Moment",
    "Opcode",
    "Place",
    "RowLists",
    "RowState",
    "RowStore",
    "Rule",
    "RunningSum",
    "SegmentPlan",
    "Shard",
    "Sketch",
    "Step",
    "StoredArray",
    "Update",
    "accumulator",
    "add_bias",
    "apply_updates",
    "arguments_of",
    "as_array",
    "as_ids",
    "as_int",
    "as_keys",
    "as_store",
    "as_values",
    "best_of_draws",
    "bfloat16",
    "can_change",
    "cast",
    "check_bag",
    "checked_ids",
    "column_sums",
    "common_dtype",
    "distinct",
    "empty",
    "entries_of",
    "finfo",
    "from_entries",
    "is_floating",
    "is_half",
    "is_held",
    "is_inexact",
    "join_openmp_team",
    "locked",
    "logging_reads",
    "measure",
    "new_allocator",
    "no_rows",
    "owners_of",
    "plan_lookup",
    "planned_bag",
    "planned_lookup",
    "planned_segments",
    "publish",
    "require",
    "resolve_ids",
    "rules",
    "share_cores",
    "short_addition",
    "solve_rows",
    "stored_rows",
    "stored_state",
    "uninterrupted",
    "unreplicated_stores",
    "warn_of_dense_cost",
    "where_positive",
    "worth_a_pass",
    "zeros",
]
