"""The CUDA backend's checks, timings and counts, on models with random weights."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "engine"))  # so that Paceline need not be installed
