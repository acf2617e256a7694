"""Whole models in transformers, with cattn and with PyTorch's attention."""
