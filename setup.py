"""Hands the native extensions to CMake, and maps the Triton kernels into the package.

Everything else is in pyproject.toml.
"""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext.optional:  # the same build makes it, if nvcc is found
            return
        import pybind11

        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            *("cmake", "-S", str(Path(__file__).resolve().parent), "-B", self.build_temp),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DSUBGD_CUDA={'OFF' if os.environ.get('SUBGD_CUDA') == '0' else 'ON'}",
        ]
        build = ["cmake", "--build", self.build_temp, "--parallel", str(os.cpu_count() or 1)]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(build, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(
                "The native kernels did not build. They need GCC or Clang with C++17. "
                "If it is nvcc that failed, set SUBGD_CUDA=0. "
                "To install the slower plain-torch reference alone, set SUBGD_REFERENCE_ONLY=1."
            ) from error


reference_only = os.environ.get("SUBGD_REFERENCE_ONLY") == "1"
extensions = [Extension("subgd_fast._cpu", []), Extension("subgd_fast._cuda", [], optional=True)]
setup(
    packages=[*find_packages(include=["subgd_fast*"]), "subgd_fast.triton"],
    package_dir={"subgd_fast": "subgd_fast", "subgd_fast.triton": "kernels/triton"},
    ext_modules=[] if reference_only else extensions,
    cmdclass={"build_ext": CMakeBuild},
)
