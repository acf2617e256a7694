"""Attention over a KV cache: `python -m bench.serving`."""
