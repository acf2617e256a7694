"""The kernels of each rank of a ring, on one device."""
