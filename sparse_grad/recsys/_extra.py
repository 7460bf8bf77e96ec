"""Imported first, so that a missing library is reported with the command that installs it."""

from rowtensor.lowlevel import require

for _module in ("pandas", "pyarrow", "tqdm", "charset_normalizer", "xopen", "threadpoolctl"):
    require(_module, "recsys")

__all__ = ["require"]
