"""Builds the kernels, once for each instruction set. ROWTENSOR_SANITIZE=1 adds AddressSanitizer and UBSan."""

import os
import sysconfig
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512}

COMPILE_FLAGS = [
    "-O3",
    "-g0",
    "-Wno-unused-function",
    "-pthread",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=off",  # fused multiply-add would make the bits depend on the instruction set
    "-fno-math-errno",  # these two let square roots and selections vectorise; no result changes
    "-fno-trapping-math",
]
LINK_FLAGS = ["-pthread", "-ldl", "-lm"]
MACROS: list[tuple[str, str | None]] = [
    ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
    # The inner loops are specialised by inlining them with constant arguments.
    ("CYTHON_INLINE", "inline __attribute__((always_inline))"),
]
DIRECTIVES = {
    "language_level": 3,
    "infer_types": True,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
}

if os.environ.get("ROWTENSOR_SANITIZE") == "1":
    SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    COMPILE_FLAGS += ["-O2", "-g1", "-fno-omit-frame-pointer", *SANITIZERS]
    LINK_FLAGS += SANITIZERS
    MACROS.append(("EXACT_ALLOCATIONS", "1"))


def compiled(name: str, source: str, flags: list[str]) -> Extension:
    extension = Extension(
        f"rowtensor._kernels.{name}",
        [source],
        include_dirs=["pyx", np.get_include()],
        depends=["setup.py", *map(str, Path("pyx").glob("*.h"))],
        define_macros=MACROS,
        extra_compile_args=COMPILE_FLAGS + flags,
        extra_link_args=LINK_FLAGS,
    )
    # The module's name is in the generated C, so each needs a folder of its own.
    return cythonize(
        extension,
        build_dir=f"build/c/{name}",
        include_path=["pyx"],
        compiler_directives=DIRECTIVES,
        quiet=True,
    )[0]


class ParallelBuild(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()


setup(
    ext_modules=[
        compiled("cpu", "pyx/cpu.pyx", []),
        *(compiled(name, "pyx/kernels.pyx", flags) for name, flags in INSTRUCTION_SETS.items()),
    ],
    cmdclass={"build_ext": ParallelBuild},
)
