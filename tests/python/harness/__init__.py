"""What the tests share: cases, their judgement by the oracle, and the C call."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))  # for `oracle`, also in programs that tests start

SWEEP = int(os.environ.get("CATTN_TEST_SWEEP", "1"))
"""Multiplies the number of generated cases. Above 1, no case is left out to save time."""

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
