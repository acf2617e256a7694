"""What the tests share: cases, the reference, the accuracy rules, and the C call."""

import os

SWEEP = int(os.environ.get("CATTN_TEST_SWEEP", "1"))
"""Multiplies the number of generated cases. Above 1, no case is left out to save time."""

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
