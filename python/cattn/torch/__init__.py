"""The PyTorch layer: the direct way to the extension, the operators, autograd and DTensors."""
