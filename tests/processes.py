"""Running other programs, with this environment's own first on the PATH."""

import os
import subprocess
import sys
from pathlib import Path

from .helpers import ROOT

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def attempt(*command, cwd=ROOT, timeout=600, **environment):
    environment = {**os.environ, "PATH": PATH, **environment}
    options = {"capture_output": True, "text": True, "timeout": timeout}
    return subprocess.run(command, cwd=cwd, env=environment, **options)


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-4000:]
    return done.stdout


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def pytest_run(*arguments, launcher=python, **environment):
    """Tests that must pass, chosen by the same markers as those of this run.

    The plugins stay out, since they would load in every process.
    """
    markers = os.environ["SUBGD_TEST_MARKERS"]
    command = "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", markers, *arguments
    return launcher(*command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **environment)
