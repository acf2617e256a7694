"""Random score and mask functions. Their ints stay small and their floats tame, and no float
decides anything, so the oracle's wider arithmetic means the same."""

import random

import torch

from harness.functions import normal

INTS = (
    *("({i} + {i})", "({i} - {i})", "({i} % 9 * {i})", "(-{i})", "({i}).abs()", "(~{i})"),
    *("({i} // {n})", "({i} % {n})", "({i} // ({i} | 1))", "({i} % ({i} | 1))", "({i} >> 2)"),
    *("({i} << ({i} & 3))", "({i} & {i})", "({i} ^ {i})", "({i}).clamp(-{n}, {n})", "({b}).int()"),
    *("torch.maximum({i}, {i})", "torch.where({b}, {i}, {i})", "wide[{i}]", "narrow[{i}, {i}]"),
)
BOOLS = (
    *("({i} < {i})", "({i} >= {i})", "({i} % 3 == {i} % 2)", "({i} != {i})", "flags[{i}]"),
    *("({b} & {b})", "({b} | {b})", "({b} ^ {b})", "(~{b})", "({b} == {b})"),
    "torch.where({b}, {b}, {b})",
)
FLOATS = (
    *("({f} + {f})", "({f} - {f})", "({f} * {f}.tanh())", "({f} / (1 + {f}.square()))"),
    *("(-{f})", "({f} / {n})", "({i} % 7 / 4)", "({b}).to(score.dtype)", "({f}).sin()"),
    *("({f}).cos()", "({f}).tanh().exp()", "(2 + {f}.square()).log()", "(1 + {f}.square()).sqrt()"),
    *("(2 + {f}.tanh()).pow({f}.tanh())", "torch.where({b}, {f}, {f})"),
    *("table[{i}, {i}]", "table[h, {i}]", "line[{i}]", "cube[{i}, {i}, {i}]"),
)
LEAVES = {"i": ("b", "h", "q", "k", "q", "k", "(q - k)", "(k - q)"), "b": ("(q >= k)",)}
LEAVES["f"] = ("score", "score", "line[q - k]", "table[h, k]", "line[q]")


class Forms(dict):
    """Fills each place of a form with an expression of its own."""

    def __init__(self, chance, depth):
        self.chance, self.depth = chance, depth

    def __missing__(self, kind):
        if kind == "n":
            return self.chance.choice([1, 2, 3, 7, 16, 50])
        if self.depth == 0 or (kind != "b" and self.chance.random() < 0.2):
            return self.chance.choice(LEAVES[kind])
        forms = {"i": INTS, "b": BOOLS, "f": FLOATS}[kind]
        return self.chance.choice(forms).format_map(Forms(self.chance, self.depth - 1))


def random_functions(device, seed):
    """The options of a call, the tensors that it learns, and the functions' text."""
    chance = random.Random(seed)
    whole = (40 * normal(device, torch.float32, 37, 5, seed=seed)).long()
    tensors = {
        "table": normal(device, torch.float32, 45, 4, seed=seed).T,
        "line": normal(device, torch.bfloat16, 90, seed=seed)[::2],
        "cube": normal(device, torch.float16, 3, 1, 11, seed=seed),
        "wide": whole[:, 1],
        "narrow": whole.int(),
        "flags": whole[:, 0] > -9,
    }
    score = "score + ({f}).tanh() + {f}.sin()".format_map(Forms(chance, 2))
    mask = "{b} | ((q + k) // 100 == b)".format_map(Forms(chance, 3))
    text = f"lambda score, b, h, q, k: {score}, lambda b, h, q, k: {mask}"
    learned = [tensors[x].requires_grad_() for x in ("table", "line", "cube") if f"{x}[" in score]
    score_mod, mask_mod = eval(text, tensors | {"torch": torch})
    return {"score_mod": score_mod, "mask_mod": mask_mod}, learned, text
