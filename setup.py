"""Hands the native extension to CMake. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            *("cmake", "-S", str(Path(__file__).resolve().parent), "-B", self.build_temp),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        build = ["cmake", "--build", self.build_temp, "--parallel", str(os.cpu_count() or 1)]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(build, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(
                "The native kernels did not build. They need GCC or Clang with C++17. "
                "To install the slower plain-torch reference alone, set SUBGD_REFERENCE_ONLY=1."
            ) from error


reference_only = os.environ.get("SUBGD_REFERENCE_ONLY") == "1"
setup(
    ext_modules=[] if reference_only else [Extension("subgd_fast._cpu", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
