import os

# Spinning OpenMP threads make small operators many times slower on a machine that has other work.
# This must be set before anything imports torch.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
