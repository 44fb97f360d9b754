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

DID_NOT_BUILD = """\
The native kernels did not build; the cause is above.
They need GCC or Clang with C++17, make, and Python's headers (on Debian: g++ make python3-dev).
If it is nvcc that failed, set SUBGD_CUDA=0.
To install the slower plain-torch reference alone, set SUBGD_REFERENCE_ONLY=1."""


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        """One run of CMake makes both: _cuda only if it finds nvcc."""
        import pybind11

        cuda = Path(self.get_ext_fullpath("subgd_fast._cuda")).resolve()
        cuda.unlink(missing_ok=True)  # an earlier build's must not be installed
        configure = [
            *("cmake", "-S", str(Path(__file__).resolve().parent), "-B", self.build_temp),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={cuda.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DSUBGD_CUDA={'OFF' if os.environ.get('SUBGD_CUDA') == '0' else 'ON'}",
        ]
        build = ["cmake", "--build", self.build_temp, "--parallel", str(os.cpu_count() or 1)]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(build, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(error, file=sys.stderr)
            # CMake would remember what was missing, even after it is installed.
            Path(self.build_temp, "CMakeCache.txt").unlink(missing_ok=True)
            raise CompileError(DID_NOT_BUILD) from error


reference_only = os.environ.get("SUBGD_REFERENCE_ONLY") == "1"
extensions = [Extension("subgd_fast._cpu", []), Extension("subgd_fast._cuda", [], optional=True)]
setup(
    packages=[*find_packages(include=["subgd_fast*"]), "subgd_fast.triton"],
    package_dir={"subgd_fast": "subgd_fast", "subgd_fast.triton": "kernels/triton"},
    ext_modules=[] if reference_only else extensions,
    cmdclass={"build_ext": CMakeBuild},
)
