"""Each sample of docs/recipes.md gives what a dense mask or bias, built in another way, does."""

import torch

import cattn
from harness.manual import samples_of

TOKENS = torch.arange(256)


def t5(names):
    offset = TOKENS - TOKENS[:, None]
    far = 8 + ((offset.abs() / 8).double().log() / torch.tensor(16.0).double().log() * 8 + 1e-9)
    bucket = torch.where(offset.abs() < 8, offset.abs(), far.clamp(0, 15).long())
    return {"bias": names["embedding"](bucket + 16 * (offset > 0)).permute(2, 0, 1)}


def swin(names):
    y, x = torch.cartesian_prod(torch.arange(16), torch.arange(16)).T
    return {"bias": names["offsets"][:, y[:, None] - y + 15, x[:, None] - x + 15]}


def neighbourhood(_):
    mask = torch.zeros(16, 16, 16, 16, dtype=torch.bool)
    for y, x in torch.cartesian_prod(torch.arange(16), torch.arange(16)).tolist():
        top, left = (min(max(z - 3, 0), 9) for z in (y, x))
        mask[y, x, top : top + 7, left : left + 7] = True
    return {"mask": mask.view(256, 256)}


def prefix(_):
    mask = torch.ones(2, 1, 256, 256, dtype=torch.bool).tril()
    mask[0, :, :, :40] = mask[1, :, :, :100] = True
    return {"mask": mask}


def documents(_):
    ids = torch.stack([TOKENS // 100, TOKENS // 70])[:, None]
    return {"mask": ids[..., None] == ids[..., None, :], "causal": True}


def tree(names):
    sees = torch.eye(5, dtype=torch.bool)
    for child, parent in enumerate(names["parents"][1:], 1):
        sees[child] |= sees[parent]
    segment = torch.repeat_interleave(torch.tensor(names["lengths"]))
    return {"mask": sees[segment[:, None], segment], "causal": True}


DENSE = [
    lambda _: {"mask": TOKENS[:, None] % 2 == TOKENS % 2},
    t5,
    swin,
    lambda names: {"alibi": names["slopes"].detach(), "causal": True},
    neighbourhood,
    prefix,
    documents,
    tree,
    lambda names: {"bias": names["pair"] + names["of_keys"][:, None, None]},
]


def test_each_recipe_computes_what_it_says():
    names = {}
    torch.manual_seed(0)
    for sample, dense in zip(samples_of("docs/recipes.md"), DENSE, strict=True):
        exec(sample, names)
        wanted = cattn.attention(*(names[x] for x in "qkv"), **dense(names))
        assert torch.allclose(names["out"], wanted, atol=1e-5), sample
        if "backward()" in sample:
            learned = names["embedding"].weight if dense is t5 else names["pair"]
            (gradient,) = torch.autograd.grad(wanted.sum(), learned)
            torch.testing.assert_close(learned.grad, gradient, rtol=1e-4, atol=1e-4)
