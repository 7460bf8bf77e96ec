"""`fuse`: the tape as it is, over arrays that are computed late, several ops at a time."""

from rowtensor.lowlevel import publish as _publish

from ._fused import fuse

__all__ = ["fuse"]

_publish(__name__)
