"""What setup.cfg cannot say: the packages, with cli/ under another name, and the C extensions."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# PIPELINE_STRICT_BUILD=1 makes a warning or a missing compiler fail the build. Otherwise the
# package installs without the extensions, and runs on the torch ops and numpy's codecs.
STRICT = os.environ.get("PIPELINE_STRICT_BUILD") == "1"
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"]
FLAGS += ["-fvisibility=hidden", "-Wall", "-Wextra", *(["-Werror"] if STRICT else [])]
# The C needs gcc or clang, so Windows builds it with mingw-w64. There gcc spills vectors to a stack
# that is not aligned for them, so the assembler must turn its aligned moves into unaligned ones.
WINDOWS = sys.platform == "win32"
FLAGS += ["-Wa,-muse-unaligned-vector-move", "-DMS_WIN64="] if WINDOWS else ["-pthread"]


def extension(package: str, name: str) -> Extension:
    return Extension(
        f"pipeline.{package}.{name}",
        sources=sorted(glob(f"pipeline/{package}/csrc/*.c")),
        depends=sorted(glob(f"pipeline/{package}/csrc/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=FLAGS,
        extra_link_args=["-static"] if WINDOWS else ["-pthread"],
        libraries=["m", "ws2_32"] if WINDOWS else ["m"],
        py_limited_api=True,
        optional=not STRICT,
    )


class ParallelBuild(build_ext):
    """Compiles an extension's files side by side, since each instruction set takes a while."""

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_all(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda one: compile_in_turn([one], **options)[0], sources))

        self.compiler.compile = compile_all
        super().build_extensions()


setup(
    cmdclass={"build_ext": ParallelBuild},
    packages=[*find_packages(include=["pipeline", "pipeline.*"]), "pipeline_cli"],
    package_dir={"pipeline_cli": "cli"},
    ext_modules=[extension("kernels", "_native"), extension("comm", "_rotated")],
    options={
        "bdist_wheel": {"py_limited_api": "cp311"},
        "build_ext": {"compiler": "mingw32"} if WINDOWS else {},
    },
)
