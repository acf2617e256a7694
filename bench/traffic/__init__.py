"""Real DRAM traffic and peak memory of standard attention and of cattn, beside their model."""
