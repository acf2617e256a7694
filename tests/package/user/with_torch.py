"""What a user of PyTorch writes: both passes, eager and compiled, against PyTorch in double."""

import torch

import cattn


def ours(q, k, v):
    return cattn.attention(q, k, v, causal=True)


def theirs(*tensors):
    q, k, v = (tensor.double().transpose(1, 2) for tensor in tensors)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return out.transpose(1, 2).float()


torch.manual_seed(0)
*inputs, dout = (torch.randn(2, 200, 4, 64, requires_grad=True) for _ in range(4))


def both_passes(attention):
    out = attention(*inputs)
    return out, *torch.autograd.grad(out, inputs, dout)


ways = [ours]
if torch.__version__ >= "2.5":  # the compiler of 2.4 cannot trace cattn's calls
    ways.append(torch.compile(ours, backend="aot_eager", fullgraph=True))
for attention in ways:
    torch.testing.assert_close(both_passes(attention), both_passes(theirs), rtol=0, atol=2e-5)
print(torch.__version__)
