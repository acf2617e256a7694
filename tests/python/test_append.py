"""Writing new tokens into a KV cache: where they go, rotary embedding, and FP8."""

import pytest
import torch

import cattn
from harness.accuracy import bits, expect_none, expect_same_bits, naming
from harness.caches import BATCHES, FP8, LATENT, Served, Step, enumerate_tokens, left_padding

PLACING = ("k_cache", "v_cache", "k_lengths", "k_starts", "page_table", "cache_rows")


def memory_of(view):
    """With the guard bands, as integers."""
    size = view.untyped_storage().nbytes() // view.element_size()
    return bits(view).as_strided((size,), (1,), 0)


def rotary_tables(step, pairs, dtype=torch.float32, **options):
    angles = torch.outer(torch.arange(max(step.keys) + 0.0), 0.8 ** torch.arange(pairs + 0.0))
    cos, sin = (x.to(step.device, dtype) for x in (angles.cos(), angles.sin()))
    return cattn.Rotary(cos, sin, **options)


def rotate(x, rotary, positions):
    """In fp64, and with the sizes of the terms, on which the error of fp32 depends."""
    x, sizes = x.double(), x.double().abs()
    if rotary is None:
        return x, sizes
    cos, sin = (table.double()[positions][:, None] for table in rotary[:2])
    pair = torch.arange(cos.shape[-1])
    first = rotary.column + (2 * pair if rotary.interleaved else pair)
    second = first + (1 if rotary.interleaved else len(pair))
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, a * sin + b * cos
    sizes[..., first] = sizes[..., second] = a.abs() + b.abs()
    return x, sizes


def expect_rounded(name, got, exact, sizes):
    """To the nearest number of its dtype, but for the error of fp32 on the way there."""
    limits = torch.finfo(got.dtype)
    exact = exact.clamp(limits.min, limits.max)
    spacing = limits.eps * exact.abs().clamp(min=limits.smallest_normal).log2().floor().exp2()
    near = (got.double() - exact).abs() <= spacing / 2 + 2**-22 * sizes
    expect_none(~near, f"wrong {name} at [new token, head, column]", got.double(), exact)


class Appending(Served):
    """A step whose queries each come with a new key and value, to replace its last ones."""

    def __init__(self, step):
        super().__init__(step)
        given = self.arguments
        self.sequence, index = enumerate_tokens(step.queries)
        ends, counts = torch.tensor(step.keys), torch.tensor(step.queries)
        self.positions = (ends - counts)[self.sequence] + index
        self.newest = (ends.cumsum(0) - ends)[self.sequence] + self.positions
        self.places = [x[self.newest] for x in self.k_places]
        self.slots = self.places[0] * given["k_cache"].shape[1] + self.places[1]
        self.new = {
            name: (8 * self.uniform(len(index), *given[f"{name}_cache"].shape[2:]) - 4).to(
                step.dtype
            )
            for name in ("k" if step.latent else "kv")
        }
        self.scales_before = {name: x.clone() for name, x in self.block_scales.items()}
        self.before = {name: memory_of(given[f"{name}_cache"]).clone() for name in self.new}

    def per_token(self, integers):
        return (
            self.like_q(integers.to(self.step.device).double())
            .nan_to_num(-9)
            .to(self.step.index_dtype)
        )

    def tokens(self):
        return {"v": None} | {name: self.like_q(x) for name, x in self.new.items()}

    def append(self, **changes):
        given = self.arguments
        options = {name: given.get(name) for name in (*PLACING, "k_scale", "v_scale")}
        options |= {name: given.get(f"q_{name}") for name in ("offsets", "lengths", "starts")}
        cattn.append(**options | self.quantized_caches() | self.tokens() | changes)

    def expect_scales(self, name, places, turned, sizes):
        """Only scales that go by token change, and they map a row's largest element to 448."""
        got, wanted = self.block_scales[name].mT, self.scales_before[name].clone().mT
        if self.step.scales == 1:
            error = (got[places] * 448.0 - turned.abs().amax(-1)).abs()
            expect_none(~(error <= 2**-21 * sizes.amax(-1)), f"wrong {name}", got[places])
            wanted[places] = got[places]
        expect_same_bits([got], [wanted])

    def expect_stored(self, rotary=None, stored=slice(None)):
        """Those new tokens are in their rows, and no other bit has changed."""
        places = tuple(x[stored] for x in self.places)
        with naming(self.step):
            for name, new in self.new.items():
                cache, turn = self.arguments[f"{name}_cache"], rotary if name == "k" else None
                got = bits(cache)[places].view(cache.dtype)
                scale = self.scale_of(f"{name}_scale")[self.newest]
                turned, sizes = rotate(new.clone(), turn, self.positions)
                if self.block_scales:
                    self.expect_scales(f"{name}_scale", places, turned[stored], sizes[stored])
                exact, sizes = turned / scale, sizes / scale
                expect_rounded(f"{name}_cache", got, exact[stored], sizes[stored])
                if turn is None and cache.dtype == new.dtype:
                    expect_same_bits([got], [new[stored]])
                wanted = self.before[name].clone()
                wanted.as_strided(cache.shape, cache.stride(), cache.storage_offset())[places] = (
                    bits(got)
                )
                memory = memory_of(cache)
                expect_none(memory != wanted, f"stray writes to the memory of {name}_cache", memory)


def mixed(device, dtype, **fields):
    return Step(device, dtype, **BATCHES["mixed"], poison=True).but(**fields)


PLACES = {
    **{f"pages of {page}": {"page": page} for page in (1, 3, 16, 256)},
    "contiguous": {"page": None},
    "heads first": {"layout": "heads_first"},
    "cache rows": {"page": None, "cache_rows": True},
    "left padding": {"k_starts": left_padding(range(7))},
    "decode": BATCHES["decode"],
    "prefill": BATCHES["prefill"],
    "padded": {"form": "padded"},
    "left padded": {"form": "left padded"},
    "many heads": {"heads": 37, "kv_heads": 37, "dim": 8, "value_dim": 24},
    "many sequences": {"queries": (1, 0, 2) * 400, "keys": (5, 3, 17) * 400, "dim": 8},
    "latent": LATENT,
}


@pytest.mark.parametrize("kind", PLACES)
def test_new_tokens_become_the_last(target, kind):
    appending = Appending(mixed(*target, **PLACES[kind]))
    appending.append()
    appending.expect_stored()


@pytest.mark.parametrize("form", ["packed", "padded", "slots alone"])
@pytest.mark.parametrize("page", [1, 16, None])
def test_slots(one_target, page, form):
    appending = Appending(
        mixed(*one_target, page=page, form="padded" if form == "padded" else None)
    )
    stored = torch.arange(len(appending.slots)) % 5 != 2
    slots = appending.per_token(appending.slots.where(stored, -1))
    if form == "slots alone":
        caches = [appending.arguments[name] for name in PLACING[:2]]
        cattn.append(*caches, **appending.tokens(), slots=slots.clamp(min=-1))
    else:
        appending.append(slots=slots)
    appending.expect_stored(stored=stored)


def test_new_tokens_in_any_strides(one_target):
    appending = Appending(Step(*one_target, **BATCHES["prefill"]))
    tokens = appending.tokens()
    qkv = torch.stack([tokens["k"], tokens["v"]], -1).transpose(0, 2).contiguous().transpose(0, 2)
    appending.append(k=qkv[..., 0], v=qkv[..., 1])
    appending.expect_stored()


ROTATIONS = {
    "halves": {"pairs": 32},
    "interleaved": {"pairs": 32, "interleaved": True},
    "partial halves": {"pairs": 11},
    "partial interleaved": {"pairs": 8, "interleaved": True},
    "halves at the end": {"pairs": 12, "column": 40},
    "interleaved at an odd column": {"pairs": 5, "column": 7, "interleaved": True},
}


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("fp32_tables", [True, False])
def test_rotary(target, fp32_tables, rotation):
    step = mixed(*target, k_starts=left_padding(range(7)))
    dtype = torch.float32 if fp32_tables else step.dtype
    appending, rotary = Appending(step), rotary_tables(step, dtype=dtype, **ROTATIONS[rotation])
    appending.append(rotary=rotary)
    appending.expect_stored(rotary)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("with_slots", [False, True])
def test_given_positions(one_target, with_slots, index_dtype):
    appending = Appending(mixed(*one_target, dim=256, index_dtype=index_dtype))
    rotary = rotary_tables(appending.step, 128)
    appending.positions = appending.positions * 7 % len(rotary.cos)
    slots = appending.per_token(appending.slots) if with_slots else None
    appending.append(rotary=rotary, positions=appending.per_token(appending.positions), slots=slots)
    appending.expect_stored(rotary)


@pytest.mark.parametrize("scales", [None, "number", "head", "sequence", "page", 1, 4])
@pytest.mark.parametrize("pairs", [0, 16])
def test_fp8_is_quantised(target, pairs, scales):
    appending = Appending(mixed(*target, cache_dtype=FP8, scales=scales))
    for new in appending.new.values():
        new[::3] *= 200  # beyond the largest number
        new[1::3] /= 2000  # below the smallest normal one
    rotary = rotary_tables(appending.step, pairs) if pairs else None
    appending.append(rotary=rotary)
    appending.expect_stored(rotary)


def test_a_found_scale_ignores_what_is_not_finite(device):
    k = torch.zeros(1, 2, 1, 16, dtype=torch.bfloat16, device=device)
    k[0, 0, 0, :3] = torch.tensor([torch.inf, torch.nan, -896])
    scale = torch.full((1, 1, 2), torch.nan, device=device)
    cache = cattn.Quantized(torch.ones_like(k).to(FP8), scale, block=1)
    cattn.append(cache, None, k, None, 2)
    assert scale.tolist() == [[[2, 1]]]
    assert cache.data[0, :, 0, :3].float().nan_to_num(7).tolist() == [[7, 7, -448], [0, 0, 0]]


def test_fp8_rounds_every_16_bit_number_to_nearest_even(device):
    k = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(1, 256, 1, 256)
    cache = torch.zeros(k.shape, dtype=torch.uint8, device=device).view(FP8)
    cattn.append(cache, None, k.to(device), None, 256)
    finite = k.float().where(k.isfinite(), torch.nan)
    got, wanted = cache.cpu().float(), finite.clamp(-448, 448).to(FP8).float()
    expect_none((got != wanted) & ~(got.isnan() & wanted.isnan()), "wrong FP8", got, wanted)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_tokens_enter_a_16_bit_cache_on_the_cpu(cache_dtype):
    appending = Appending(mixed("cpu", torch.float32, cache_dtype=cache_dtype))
    rotary = rotary_tables(appending.step, 20)
    appending.append(rotary=rotary)
    appending.expect_stored(rotary)


STEPS = {
    "decode": BATCHES["decode"],
    "mixed": {},
    "int64": {"index_dtype": torch.int64, "k_starts": left_padding(range(7))},
    "left padded": {"form": "left padded", "k_starts": left_padding(range(7)), "page": None},
    "fp8": {"cache_dtype": FP8, "scales": "head"},
    "fp8 in blocks": {"cache_dtype": FP8, "scales": 2},
    "fp8 by token": {"cache_dtype": FP8, "scales": 1},
    "latent": BATCHES["drafts"] | LATENT,
    "latent fp8 by token": BATCHES["drafts"] | LATENT | {"cache_dtype": FP8, "scales": 1},
}


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("turned", [False, True])
def test_one_call_appends_and_attends(device, turned, kind):
    appending = Appending(mixed(device, torch.bfloat16, **STEPS[kind]))
    step, q = appending.step, appending.arguments["q"]
    rotary = rotary_tables(step, 16, column=step.dim - 32) if turned else None
    given_q = q.clone()
    results = appending.run(**appending.tokens(), rotary=rotary)
    appending.expect_stored(rotary)
    expect_same_bits([q], [given_q])

    if turned:  # q must be turned as keys are, which the other tests judge
        as_keys, slots = torch.empty_like(appending.q)[None], torch.arange(len(appending.q))
        options = {"slots": slots, "positions": appending.positions, "rotary": rotary}
        cattn.append(as_keys, None, appending.q, None, **options)
        appending.q = as_keys[0]
    for name, rows in (("k", appending.k), ("v", appending.v)):
        cache = appending.arguments[f"{name}_cache"]
        rows[appending.newest] = bits(cache)[tuple(appending.places)].view(cache.dtype).float()
    appending.check(results)


# Each spoils the second of three sequences, which has two new tokens in one page.
FAULTS = {
    "a length past the end": ("k_lengths", 10**5),
    "the largest length": ("k_lengths", 2**31 - 1),
    "the smallest length": ("k_lengths", -(2**31)),
    "a length of 0": ("k_lengths", 0),
    "a start past the new tokens": ("k_starts", 40),
    "a negative start": ("k_starts", -1),
    "page -1": ("page_table", -1),
    "a page past the last": ("page_table", 2**31 - 1),
    "a row past the last": ("cache_rows", 5),
    "slot -2": ("slots", -2),
    "a slot past the last": ("slots", 10**6),
    "position -1": ("positions", -1),
    "a position past the tables": ("positions", 50),
}


def spoilt(device, fault):
    name, value = FAULTS[fault]
    step = Step(device, torch.bfloat16, (2, 2, 2), (20, 40, 50), k_starts=(0, 0, 0))
    appending = Appending(step.but(page=None, cache_rows=True) if name == "cache_rows" else step)
    options = {"rotary": rotary_tables(step, 8) if name == "positions" else None}
    if name in ("slots", "positions"):
        options[name] = appending.per_token(getattr(appending, name))
    (appending.arguments | options)[name][1] = value
    return appending, options


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_place_is_an_error_on_the_cpu_and_when_validated(device, fault, monkeypatch):
    monkeypatch.setenv("CATTN_VALIDATE", str(int(device == "cuda")))
    appending, options = spoilt(device, fault)
    with pytest.raises(
        ValueError, match=FAULTS[fault][0].replace("k_starts", "k_(starts|lengths)")
    ):
        appending.append(**options)
    appending.expect_stored(stored=slice(0))


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS)
def test_a_gpu_leaves_out_tokens_with_a_bad_place(fault):
    appending, options = spoilt("cuda", fault)
    appending.append(**options)
    if options["rotary"] is not None:  # those tokens have rows, where their keys are NaN
        places = tuple(x[appending.sequence == 1] for x in appending.places)
        assert appending.arguments["k_cache"][places].isnan().all()
        for name, before in appending.before.items():
            cache = appending.arguments[f"{name}_cache"]
            before = before.as_strided(cache.shape, cache.stride(), cache.storage_offset())
            bits(cache)[places] = before[places]
    appending.expect_stored(options["rotary"], stored=appending.sequence != 1)


@pytest.mark.gpu
def test_a_full_sequence_does_not_spill_into_the_next():
    appending = Appending(Step("cuda", torch.bfloat16, (4,) * 3, (32,) * 3, page=None, room=32))
    appending.arguments["k_lengths"][1] += 3
    appending.append()
    appending.places[1][4] += 3
    appending.expect_stored(stored=torch.tensor([0, 1, 2, 3, 4, 8, 9, 10, 11]))
