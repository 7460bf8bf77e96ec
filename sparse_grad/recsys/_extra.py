"""Imported first, so that a missing library is reported with the command that installs it."""

from rowtensor._extras import require

for _module in ("pandas", "pyarrow", "tqdm"):
    require(_module, "recsys")

__all__ = ["require"]
