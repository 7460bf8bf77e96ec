"""The compiled kernels for the widest instruction set that the processor has and ROWTENSOR_ISA allows."""

import importlib.util
import os

from rowtensor._kernels.cpu import instruction_sets

_KNOWN = ("baseline", "avx2", "avx512")


def _choose() -> str:
    cap = os.environ.get("ROWTENSOR_ISA", "").strip().lower() or _KNOWN[-1]
    if cap not in _KNOWN:
        raise ValueError(f"ROWTENSOR_ISA must be one of {', '.join(_KNOWN)}, got {cap!r}")
    allowed = _KNOWN[: _KNOWN.index(cap) + 1]
    built = [name for name in instruction_sets() if importlib.util.find_spec(f"{__name__}.{name}")]
    return [name for name in built if name in allowed][-1]


INSTRUCTION_SET = _choose()
_module = importlib.import_module(f"{__name__}.{INSTRUCTION_SET}")
globals().update({name: value for name, value in vars(_module).items() if not name.startswith("_")})
