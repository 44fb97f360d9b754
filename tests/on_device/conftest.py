"""Tests on a GPU, or on a simulated one. tests/backends/test_gpu_builds.py starts the latter."""

import os

import torch

SIMULATING = os.environ.get("SUBGD_SIMULATED_DEVICE") == "1"

collect_ignore_glob = [] if SIMULATING or torch.cuda.is_available() else ["test_*"]
