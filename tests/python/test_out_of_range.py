"""Values out of range that only the GPU knows: that sequence gets NaN, and no other changes.

The emulator runs these too, with "cpu" as the device.
"""

import pytest
import torch

import cattn

pytestmark = pytest.mark.gpu

HIGH = 2**32  # an int64 whose low word alone would be in range
OFFSETS = (0, 70, 200, 230)


@pytest.fixture
def device():
    return "cuda"


def normal(device, *shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def as_tensors(device, arrays, fault):
    """The sound arrays, and a copy with the fault."""
    name, index, value = fault
    dtype = torch.int64 if abs(value) >= 2**31 else torch.int32
    sound = {key: torch.tensor(x, dtype=dtype, device=device) for key, x in arrays.items()}
    spoilt = sound | {name: sound[name].clone()}
    spoilt[name][index] = value
    return sound, spoilt


def expect_nan_only_in(tokens, got, wanted):
    """`tokens` indexes the first axis."""
    assert wanted[tokens].numel() and not wanted.isnan().any()
    assert got[tokens].isnan().all()
    got = got.clone()
    got[tokens] = wanted[tokens]
    torch.testing.assert_close(got, wanted, rtol=2**-6, atol=2**-6)


PADDED = {"q_lengths": (90, 90, 31), "k_lengths": (90, 50, 90), "k_starts": (0, 3, 8)}
PADDED_FAULTS = [
    ("q_lengths", 1, 91),
    ("q_lengths", 1, -1),
    ("k_lengths", 1, 91),
    ("k_lengths", 1, HIGH + 50),
    ("k_starts", 1, 51),
    ("k_starts", 1, -1),
]


@pytest.mark.parametrize("fault", PADDED_FAULTS, ids=str)
def test_a_padded_batch(device, fault):
    q, k, v, dout = normal(device, 4, 3, 90, 2, 64)
    sound, spoilt = as_tensors(device, PADDED, fault)
    wanted = cattn.attention(q, k, v, return_lse=True, **sound)
    for got, right in zip(cattn.attention(q, k, v, return_lse=True, **spoilt), wanted, strict=True):
        expect_nan_only_in(1, got, right)

    gradients = cattn.attention_backward(dout, q, k, v, *wanted, **spoilt)
    right = cattn.attention_backward(dout, q, k, v, *wanted, **sound)
    expect_nan_only_in(1, gradients[0], right[0])
    for got, x in zip(gradients[1:], right[1:], strict=True):
        assert got[1, 3:50].isnan().all()
        torch.testing.assert_close(got[::2], x[::2], rtol=2**-6, atol=2**-6)


PACKED_FAULTS = [
    (("q_offsets", 3, 231), slice(200, 230)),
    (("q_offsets", 3, -1), slice(200, 230)),
    (("q_offsets", 0, -1), slice(0, 70)),
    (("k_offsets", 3, HIGH + 230), slice(200, 230)),
    (("k_offsets", 1, 999), slice(0, 200)),
]


@pytest.mark.parametrize(("fault", "tokens"), PACKED_FAULTS, ids=str)
def test_a_packed_batch(device, fault, tokens):
    q, k, v = normal(device, 3, 230, 2, 64)
    sound, spoilt = as_tensors(device, {"q_offsets": OFFSETS, "k_offsets": OFFSETS}, fault)
    got, wanted = (cattn.packed_attention(q, k, v, **x) for x in (spoilt, sound))
    expect_nan_only_in(tokens, got, wanted)


def test_tokens_that_two_sequences_claim(device):
    q, k, v = normal(device, 3, 230, 2, 64)
    offsets = torch.tensor([0, 120, 70, 230], dtype=torch.int32, device=device)
    assert cattn.packed_attention(q, k, v, offsets)[70:120].isnan().all()


# The queries of each of three sequences, the heads, the KV heads, and the two head dimensions.
ROUTES = {
    "decode": ((1, 1, 1), 4, 2, 64, 64),
    "prefill": ((40, 40, 40), 4, 2, 64, 64),
    "a decode among prompts": ((40, 2, 40), 4, 2, 64, 64),
    "a prompt among decodes": ((1, 40, 0), 4, 2, 64, 64),
    "latent": ((1, 1, 1), 32, 1, 576, 512),
}
PAGED = {"k_lengths": (60, 150, 45), "page_table": torch.arange(30).view(3, 10).tolist()}
PAGED_FAULTS = [
    ("k_lengths", 1, 161),
    ("k_lengths", 1, -1),
    ("page_table", (1, 0), -1),
    ("page_table", (1, 9), 30),
    ("page_table", (1, 4), HIGH + 14),
]


class Serving:
    def __init__(self, device, route):
        counts, heads, kv_heads, dim, value_dim = ROUTES[route]
        ends = torch.tensor((0, *counts)).cumsum(0)
        self.own, self.tokens = slice(ends[1], ends[2]), int(ends[3])
        self.q = normal(device, self.tokens, heads, dim)
        self.k_cache, v_cache = normal(device, 2, 30, 16, kv_heads, dim)
        self.v_cache = v_cache if dim == value_dim else self.k_cache[..., :value_dim]
        self.k = normal(device, self.tokens, kv_heads, dim)
        self.v = self.k.flip(-1) if dim == value_dim else None
        self.offsets = ends.int().to(device) if len(set(counts)) > 1 else None
        self.device = device

    def as_batch(self, x):
        return x if x is None or self.offsets is not None else x.unflatten(0, (3, -1))

    def attend(self, appends=False, **options):
        """The output with the LSE as one more column, as [tokens, heads, columns]."""
        if appends:
            options |= {"k": self.as_batch(self.k), "v": self.as_batch(self.v)}
        for name in {"slots", "positions"} & set(options):
            options[name] = self.as_batch(options[name])
        caches = (self.k_cache, self.v_cache)
        out, lse = cattn.cache_attention(
            self.as_batch(self.q), *caches, q_offsets=self.offsets, return_lse=True, **options
        )
        return torch.cat([out.float(), lse.mT[..., None]], -1).flatten(0, -3)


@pytest.mark.parametrize("fault", PAGED_FAULTS, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_a_cache(device, route, fault):
    serving = Serving(device, route)
    sound, spoilt = as_tensors(device, PAGED, fault)
    expect_nan_only_in(serving.own, serving.attend(**spoilt), serving.attend(**sound))


@pytest.mark.parametrize("name", ["k_lengths", "slots", "positions"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_step_that_loses_a_token(device, route, name):
    """The attention alone would find nothing wrong in any of these."""
    serving = Serving(device, route)
    last, count = serving.own.stop - 1, serving.own.stop - serving.own.start
    fault = {
        "k_lengths": ("k_lengths", 1, count - 1),
        "slots": ("slots", last, -2),
        "positions": ("positions", last, 200),
    }[name]
    arrays = PAGED | {"positions": range(serving.tokens)}
    if name == "slots":
        arrays["slots"] = [-1] * serving.tokens
    sound, spoilt = as_tensors(device, arrays, fault)
    rotary = cattn.Rotary(*normal(device, 2, 200, 8).clamp(-1, 1))
    wanted = serving.attend(True, rotary=rotary, **sound)
    expect_nan_only_in(serving.own, serving.attend(True, rotary=rotary, **spoilt), wanted)
    if name != "positions":
        del sound["positions"], spoilt["positions"]
        serving = Serving(device, route)  # the first one's cache keeps the NaN
        wanted = serving.attend(True, **sound)
        expect_nan_only_in(serving.own, serving.attend(True, **spoilt), wanted)


def test_a_key_that_could_not_be_turned_shows_in_later_steps(device):
    serving = Serving(device, "decode")
    sound, spoilt = as_tensors(device, PAGED | {"positions": [[0], [1], [2]]}, ("positions", 1, -1))
    rotary, results = cattn.Rotary(*normal(device, 2, 200, 8)), []
    for arrays in (sound, spoilt):
        new = (serving.as_batch(serving.k), serving.as_batch(serving.v))
        cattn.append(serving.k_cache, serving.v_cache, *new, rotary=rotary, **arrays)
        del arrays["positions"]
        results.append(serving.attend(**arrays))
    expect_nan_only_in(1, results[1], results[0])


@pytest.mark.parametrize("fault", [("offsets", 2, 1000), ("k_lengths", 1, 1)], ids=str)
def test_a_misplaced_append_spares_older_keys_and_shows_in_later_steps(device, fault):
    serving = Serving(device, "a decode among prompts")
    sound, spoilt = as_tensors(device, PAGED | {"offsets": [0, 40, 42, 82]}, fault)
    caches, own_pages = (serving.k_cache, serving.v_cache), slice(10, 20)
    before = [x[own_pages].clone() for x in caches]
    cattn.append(*caches, serving.k, serving.v, **spoilt)
    last = int(spoilt["k_lengths"][1]) - 1
    for cache, old in zip(caches, before, strict=True):
        changed = (cache[own_pages] != old).flatten(2).any(2).flatten()
        assert changed.nonzero().tolist() == [[last]]
    later = serving.attend(k_lengths=sound["k_lengths"], page_table=sound["page_table"])
    assert later[serving.own.stop - 1].isnan().all()


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf])
def test_an_append_under_a_bad_scale_stores_nan(device, scale):
    k_cache, v_cache = torch.zeros(2, 1, 4, 2, 64, device=device).to(torch.float8_e4m3fn)
    scales = torch.tensor([1, scale], device=device)
    cattn.append(k_cache, v_cache, *normal(device, 2, 1, 1, 2, 64), 1, k_scale=scales)
    assert k_cache[0, 0].float().isnan().tolist() == [[False] * 64, [True] * 64]


@pytest.mark.parametrize("route", ["decode", "prefill"])
def test_padding_sequences_stay_valid(device, route):
    """As in a captured graph that is larger than its batch."""
    serving = Serving(device, route)
    arrays = PAGED | {"slots": [-1] * serving.tokens}
    _, padded = as_tensors(device, arrays, ("k_lengths", 1, 0))
    padded["page_table"][1] = -1
    results = serving.attend(True, **padded)
    assert not results.isnan().any() and (results[serving.own, :, :-1] == 0).all()
