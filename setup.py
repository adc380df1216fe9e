import sys
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

SOURCES = sorted(str(path) for path in Path("csrc").rglob("*.cpp") if "cuda" not in path.parts)
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
# Contraction is off because a rebuilt tensor must have the bits of the first one.
FLAGS = ["-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", *OPENMP]

setup(
    ext_modules=[
        CppExtension(
            "safe_ops._C",
            SOURCES,
            depends=[str(path) for path in Path("csrc").rglob("*.h")],
            extra_compile_args=[*FLAGS, "-DAT_PER_OPERATOR_HEADERS"],
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
