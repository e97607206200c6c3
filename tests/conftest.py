"""Tests share the cores among themselves, so each keeps to one unless it asks for workers."""

import gc
import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", LOKY_MAX_CPU_COUNT="1", MPLBACKEND="Agg")


def pytest_collection_finish():
    """Every full collection would otherwise walk all of torch, SciPy and Matplotlib."""
    gc.freeze()
