"""From Python to a function's operations: what each gives, what is captured, what is refused."""

import functools
import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import cattn
from cattn._functions.program import Opcode
from harness.functions import draw, new_table, normal, relative
from harness.manual import ROOT

COUNT = 41
SCORES = torch.arange(COUNT) / 4 - 5


def values_of(function, device="cpu"):
    """function(x, n) and its derivative, for x from -5 to 5 and n from -20 to 20. With one key, the
    LSE is the score."""
    x = SCORES.to(device, copy=True).requires_grad_()
    one = torch.ones(1, 1, 1, 1, device=device)
    _, lse = cattn.attention(
        x.view(1, -1, 1, 1),
        one,
        one,
        score_mod=lambda score, b, h, q, k: function(score, q - COUNT // 2) + 0.0,
        return_lse=True,
    )
    return lse.detach().flatten().cpu(), torch.autograd.grad(lse.sum(), x)[0].cpu()


def expect_like_pytorch(function, device="cpu", tolerance=1e-5):
    x = SCORES.double().requires_grad_()
    wanted = function(x, torch.arange(COUNT) - COUNT // 2).double() + 0 * x
    exact = wanted.detach().float(), torch.autograd.grad(wanted.sum(), x)[0].float()
    torch.testing.assert_close(values_of(function, device), exact, rtol=tolerance, atol=tolerance)


def parsed(expression):
    names = {"F": torch.nn.functional, "math": math, "np": np, "torch": torch, "TABLE": TABLE}
    return eval(f"lambda x, n: {expression}", names)


EXPRESSIONS = """
    n.type(torch.float32) / 3; (n > 0).type(torch.int32) * 3
    x + n; 2 - x; n * x; x / 3; 7 / (n * n + 1); n / 3; -x; +n; abs(x); abs(n); x ** 2; x ** 3.0
    n ** 3; 2 ** x; 1.5 ** x; 2 ** abs(n); 3 ** (n % 5); (x + 6) ** -1.5; (x + 6) ** (n / 9); x ** 0
    n // 3; n // -3; n % 3; n % -3; 50 // (n * n + 1); 50 % (n * n + 1); x % 1.5
    torch.div(n, 3, rounding_mode="trunc"); torch.div(x, -2, rounding_mode="floor"); n.div(4)
    torch.fmod(n, 3); torch.fmod(x, -1.5); torch.remainder(n, 7); torch.floor_divide(n, 2); n & 5
    n | 5; 5 ^ n; ~n; n << 2; n >> 1; 1 << (n & 7); torch.bitwise_not(n > 0); x < 1; x <= 1; n > 2
    2 >= n; n == 3; n != x; x.gt(n); torch.eq(n, 1); (n > 0) == (x > 2); (n > 0) & (x < 3)
    (n > 4) | (n < 0); (n > 0) ^ (x > 2); ~(n > 0); (n > 0) + (x > 2); (n > 0) * (x > 2)
    (n > 0) * x; torch.logical_and(n, x > 1); torch.logical_or(n > 9, n < 0); torch.logical_not(n)
    torch.logical_xor(n, x > 1); True & (n > 0); torch.where(n > 0, x, 2.5)
    torch.where(x > 1, n, -1); x.where(n > 3, x * x); x.masked_fill(n > 0, 7); x.clamp(-1.1, 2.1)
    torch.clamp(n, min=-3); n.clamp(max=2.5); x.clamp_min(0.1); n.clamp_max(3)
    torch.minimum(x, n + 0.1); torch.maximum(n, -n); torch.min(n, 3 - n); x.max(1.1 - x)
    x.clip(0.1, 1.1); x.floor(); x.ceil(); x.trunc(); x.round(); n.floor(); x.sign(); n.sign()
    x.square(); x.long(); x.int() * 2; n.float() / 2; x.bool(); (n > 0).to(x.dtype)
    x.to(torch.int64); n.to(dtype=torch.float32) / 3; n.type_as(x) / 3; x.to(x.device); x.double()
    n.to("cpu", torch.bool); x.exp(); torch.exp2(x); torch.expm1(x); (x + 6).log(); (n + 21).log2()
    (x + 6).log10(); (x + 6).log1p(); (x + 6).sqrt(); (x + 6).rsqrt(); (x + 6).reciprocal()
    x.tanh(); x.sin(); x.cos(); (x / 4).tan(); x.sinh(); x.cosh(); x.sigmoid()
    torch.sigmoid(x * 40); F.softplus(x * 9); F.relu(x); F.softplus(x, 2, 5); F.logsigmoid(x)
    F.silu(x); F.leaky_relu(x, 0.1); torch.special.expit(x); F.tanh(x); (x / x).isnan()
    (1 / x).isinf(); (1 / x).isfinite(); torch.zeros_like(x); torch.full_like(n, 3) + x
    n.new_ones((), dtype=torch.bool); x.new_full((), 2.5); x.new_tensor(1.5); x.new_zeros(())
    x * np.float32(2) + np.int64(3); x - torch.tensor(2.0); torch.tensor(2) - n
    torch.tensor([3]) * x; torch.tensor(3) >= n; torch.tensor(50) // (n * n + 1)
    torch.tensor(1.5) ** x; torch.tensor(1.0).where(n > 0, x)
"""


@pytest.mark.parametrize("line", EXPRESSIONS.strip().splitlines(), ids=lambda x: x.strip()[:20])
def test_each_operation_and_its_derivative_are_pytorchs(line):
    for expression in line.strip().split("; "):
        try:
            expect_like_pytorch(parsed(expression))
        except Exception as error:
            raise AssertionError(expression) from error


@pytest.mark.parametrize(
    "expression",
    [
        "F.softplus(x - 18)",
        "(10**x / 1e5).log1p()",
        "(10**x / 1e5).expm1()",
        "(10**x / 1e5).sinh()",
    ],
)
def test_small_results_keep_their_digits(expression):
    expect_like_pytorch(parsed(f"{expression}.log()"))


def test_divmod_and_round():
    got, _ = values_of(lambda x, n: sum(divmod(n, 3)) + round(x))
    assert got.tolist() == [
        sum(divmod(n - 20, 3)) + round(x) for n, x in enumerate(SCORES.tolist())
    ]


def test_a_rule_is_gathered_in_place_on_a_tensor():
    def function(x, n):
        rule = torch.tensor(False)
        rule |= n > 5
        rule &= n < 9
        return rule

    assert values_of(function)[0].nonzero().flatten().tolist() == [26, 27, 28]


def every_opcode(x, n):
    """No score lies on a step, where a kernel's rounding could move it across."""
    x = x + 0.1
    whole = (n // 3 + n % -5) * (abs(-n) >> 1) - ((n << 2) & 21 | 2) + (~n ^ 6) + x.int()
    flag = ((n < 3) & (x <= 4) | (n == 9)) ^ ~(x != 1)
    smooth = (x / 3).exp() - torch.exp2(-x / 2) * (x + 6).log() + (x + 7).log2() / (x + 8).sqrt()
    smooth = smooth + x.tanh() * x.sin() - x.cos() + (x + 6) ** (x / 9) + abs(x).floor()
    return torch.where(flag, smooth, -smooth.clamp(-0.3, 2.1)) + whole.clamp(-40, 40) / 16 + flag


def test_every_opcode_on_each_device(device):
    expect_like_pytorch(every_opcode, device, 1e-5 if device == "cpu" else 1e-4)


def test_the_opcodes_are_those_of_the_header():
    declared = re.findall(r"CATTN_OP_(\w+) = (\d+)", (ROOT / "include/cattn.h").read_text())
    assert [(x.name, str(x.value)) for x in Opcode] == declared


# ---- Captured tensors ----

DTYPES = "float32 bfloat16 float16 bool uint8 int8 int16 int32 int64"


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_a_tensor_of_any_dtype_is_read(dtype):
    table = (torch.arange(COUNT * 2) % 7).to(getattr(torch, dtype))[::2]
    expect_like_pytorch(lambda x, n: x * table[n])


def test_every_way_to_index():
    table, rows = normal("cpu", torch.float32, 3, 5, 7).permute(2, 0, 1), torch.tensor([4, 0, 6])
    embedding, n = torch.nn.Embedding(7, 3), torch.arange(COUNT) - COUNT // 2
    for function in (
        lambda i, j, k: table[i, j, k],
        lambda i, j, k: table[i][j][k],
        lambda i, j, k: table[:, j][i, k],
        lambda i, j, k: table[..., k][i][j],
        lambda i, j, k: table[i, ..., k][j],
        lambda i, j, k: table[i, 1, -1] + table[2][j][k] + table[i][torch.tensor(2)][0],
        lambda i, j, k: table[rows[j], j, k] + table.exp()[i, j, k],
        lambda i, j, k: embedding(i)[j],
    ):
        got, _ = values_of(lambda x, n, function=function: function(n % 7, n % 3, n % 5 - 5))
        wanted = torch.stack([function(m % 7, m % 3, m % 5 - 5) for m in n])
        torch.testing.assert_close(got, wanted.detach())


def test_a_tensor_of_the_highest_rank_and_indices_out_of_range(device):
    table = normal(device, torch.float32, 2, 1, 3, 1, 2, 2, 3, 9).transpose(0, 6)
    got, _ = values_of(lambda x, n: table[n, n * 10**8, 1, 0, -n, n % 2, -1, n], device)
    n = torch.arange(COUNT) - COUNT // 2

    def inside(index, size):
        return index.where(index >= 0, index + size).clamp(0, size - 1)

    wanted = table.cpu()[inside(n, 3), 0, 1, 0, inside(-n, 2), n % 2, -1, inside(n, 9)]
    torch.testing.assert_close(got, wanted)


def test_gradients_reach_what_a_captured_tensor_was_made_from():
    q, k, v = draw("cpu", torch.float32, queries=30)
    source = new_table("cpu").detach().half().requires_grad_()
    table = source.tanh().float()
    found = [
        torch.autograd.grad(cattn.attention(q, k, v, score_mod=function).square().sum(), source)
        for function in (relative(table), lambda *given: relative(source.tanh().float())(*given))
    ]
    assert found[0][0].any() and torch.equal(*found[0], *found[1])


SHIFT = 1


def test_a_changed_closure_or_global_is_followed(monkeypatch):
    factor, table = 1.0, torch.zeros(COUNT)

    def function(x, n):
        return x * factor + SHIFT + table[n]

    torch.testing.assert_close(values_of(function)[0], SCORES + 1)
    factor, table = 2.0, torch.ones(3)
    monkeypatch.setitem(globals(), "SHIFT", 5)
    torch.testing.assert_close(values_of(function)[0], SCORES * 2 + 6)
    table += 1
    torch.testing.assert_close(values_of(function)[0], SCORES * 2 + 7)


# ---- Refusals ----

TABLE = torch.zeros(4, 9)
REFUSED = {
    "x if n > 0 else -x": "Python control flow",
    "(n > 0) and (n < 5)": "Python control flow",
    "0 < n < 5": "Python control flow",
    "max(x, 0)": "Python control flow",
    "math.exp(x)": "Python number",
    "[1, 2][n]": "Python number",
    "torch.erf(x)": "uses erf, which is not supported",
    "x.cumsum(0)": "uses cumsum",
    "x.item()": "uses item",
    "x.add_(1)": "uses add_",
    "np.arctan(x)": "uses arctan",
    "torch.stack([x, x])": "uses stack",
    "x.max()": "uses max as a reduction",
    "x & 1": "gives a float to &",
    "n + 2**31": "uses the integer 2147483648",
    "TABLE[n]": r"shape \[4, 9\] that lacks an index",
    "x + TABLE": r"shape \[4, 9\] that lacks an index",
    "TABLE[n, n][n]": "too many indices",
    "TABLE[n, x]": "an index that is no integer",
    "TABLE[n, 1:3]": "an index that is no integer",
    "np.zeros(3)[n]": "indexes one that cattn cannot reach",
    "sum(torch.zeros(3)[n] for _ in range(9))": "captures more than 8 tensors",
    "x.astype('i4')": "uses the dtype i4",
    "torch.tensor(n)": "makes a tensor of one",
    "np.round(x, 1)": "uses round with arguments that are not supported",
    "round(x, 1)": "uses round with arguments",
    "x.add(n, alpha=2)": "uses add with arguments",
    "TABLE.double()[n, n]": "captures a tensor in float64",
    "x + np.array(1.0)": "captures a tensor in float64",
    "x + 'a'": "computes with a str",
}


@pytest.mark.parametrize("expression", REFUSED)
def test_what_cannot_be_traced_is_named(expression):
    with pytest.raises(NotImplementedError, match=f"^score_mod .*{REFUSED[expression]}"):
        values_of(parsed(expression))


def test_a_refusal_shows_the_users_line():
    def helper(x):
        return torch.erf(x)  # this one

    line = helper.__code__.co_firstlineno + 1
    with pytest.raises(
        NotImplementedError, match=f'tracing.py", line {line}, in helper\n.*this one'
    ):
        values_of(lambda x, n: helper(x) + 1)


def test_wrong_functions_and_tensors():
    q, kept = torch.ones(1, 3, 1, 8), []
    cattn.attention(q, q, q, score_mod=lambda *given: kept.extend(given) or given[0])
    late = torch.tensor([0, 2**40])
    huge, meta = torch.zeros(1).expand(2**31), torch.zeros(3, device="meta")
    for options, error, message in [
        ({"score_mod": q}, TypeError, "score_mod is a torch.Tensor; it must be a function"),
        ({"score_mod": lambda *_: None}, TypeError, "score_mod returns None"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "int32>; it must return a bool"),
        ({"mask_mod": lambda s, b, h, q, k: s}, TypeError, r"mask_mod must take \(batch, head"),
        ({"score_mod": lambda s, b, h, q, k: q > k}, TypeError, "goes in mask_mod"),
        ({"mask_mod": lambda b, *_: late[b] > 0}, ValueError, "mask_mod holds 1099511627776; "),
        ({"score_mod": lambda s, *_: s + kept[0]}, NotImplementedError, "kept from another call"),
        ({"score_mod": lambda s, *_: sum(range(200), s)}, ValueError, "more than 256 operations"),
        (
            {"score_mod": lambda s, b, *_: TABLE[:0][b, b]},
            ValueError,
            "score_mod reads captured tensor 0, which has no",
        ),
        ({"mask_mod": lambda b, *_: huge[b] > 0}, ValueError, r"mask_mod->captured\[0\] holds"),
        ({"score_mod": lambda s, b, *_: meta[b]}, ValueError, "on meta"),
        ({"score_mod": lambda s, *_: s + torch.ones([1] * 9)}, ValueError, "9 axes"),
    ]:
        with pytest.raises(error, match=message):
            cattn.attention(q, q, q, **options)


# ---- NumPy ----

SLOPES = np.array([0.5, 0.25, 0.125, 1.0], np.float32)


def decay(h, distance):
    return np.exp(-SLOPES)[h] * np.abs(distance)


class Documents:
    def __init__(self, document):
        self.document = document

    def same(self, b, h, q, k):
        return np.logical_or(self.document[q] == self.document[k], k == 0)


def test_numpys_arrays_and_functions_give_what_pytorchs_do():
    inputs, table = draw("cpu", torch.float32, queries=50), new_table("cpu")
    document, slopes = torch.arange(50) // 20, torch.tensor(np.exp(-SLOPES))
    array, dtable = table.detach().numpy(), np.empty(table.shape, np.float32)

    def in_numpy(score, b, h, q, k, scale):
        bias = array[h][np.clip(q - k, -20, 20) + 20] - decay(
            h, (q - k).astype(np.float32).astype("int64")
        )
        return np.where(q > k, np.tanh(score), np.maximum(score * scale, 0)) + bias

    def in_torch(score, b, h, q, k):
        bias = table[h][(q - k).clamp(-20, 20) + 20] - slopes[h] * (q - k).abs()
        return torch.where(q > k, score.tanh(), (score * 2).clamp(min=0)) + bias

    def mask_mod(b, h, q, k):
        return (document[q] == document[k]) | (k == 0)

    wanted = cattn.attention(*inputs, score_mod=in_torch, mask_mod=mask_mod)
    q, k, v = (x.detach().numpy() for x in inputs)
    same = Documents(document.numpy().astype(np.uint16)).same
    options = {"score_mod": functools.partial(in_numpy, scale=np.array(2, np.float16))}
    out, lse = cattn.attention(q, k, v, return_lse=True, mask_mod=same, **options)
    options |= {"mask_mod": cattn.summarize_mask_mod(same, q, k), "dcaptured": [(array, dtable)]}
    got = out, *cattn.attention_backward(out, q, k, v, out, lse, **options), dtable
    wanted = wanted, *torch.autograd.grad(wanted, [*inputs, table], wanted)
    torch.testing.assert_close([*map(torch.from_numpy, got)], [*wanted], rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match=r"dcaptured\[0\] is for an array that score_mod does not"):
        cattn.attention_backward(out, q, k, v, out, lse, dcaptured=[(array, dtable)])
    with pytest.raises(TypeError, match=r"score_mod's tensor 0 is a torch\.Tensor"):
        cattn.attention(q, k, v, score_mod=in_torch)


def test_numpys_integers_must_fit_in_32_bits():
    q, end = np.ones((1, 3, 1, 8), np.float32), np.full(3, np.iinfo(np.int64).max)
    with pytest.raises(ValueError, match="mask_mod's tensor 0 holds 9223372036854775807; "):
        cattn.attention(q, q, q, mask_mod=lambda b, h, i, j: i < end[j])


@pytest.mark.gpu
def test_a_gpu_asserts_that_integers_fit_in_32_bits():
    """In another process, whose GPU context is then lost."""
    program = """if True:
        import torch, cattn
        q, end = torch.ones(1, 3, 1, 64, device="cuda").half(), torch.full((3,), 2, device="cuda")
        for _ in range(2):
            cattn.attention(q, q, q, mask_mod=lambda b, h, i, j: i < end[j]).sum().item()
            print("ran", flush=True)
            end += 2**40
    """
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.count("ran\n") == 1 and "device-side assert" in run.stderr, run.stderr


def test_jax_is_refused_by_name():
    q = pytest.importorskip("jax.numpy").ones((1, 3, 1, 8))
    summary = cattn.summarize_mask_mod(lambda b, h, q, k: q > k, np.array(q), np.array(q))
    for mask_mod in (summary.function, summary):
        with pytest.raises(NotImplementedError, match=r"jax\.Array; mask_mod needs"):
            cattn.attention(q, q, q, mask_mod=mask_mod)
