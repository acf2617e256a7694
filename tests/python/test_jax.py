"""What the calls take from JAX and give back, their errors, and the programs that they become."""

import functools
import re

import numpy as np
import pytest
import torch

import cattn
from harness.caches import BATCHES, FP8, Served, Step, left_padding
from harness.cases import CORNERS, KINDS, Case
from harness.in_jax import (
    expect_close,
    jax,
    jnp,
    normal,
    on_the_cpu,  # noqa: F401
    qkv,
    to_jax,
    to_torch,
)
from harness.modifiers import Pattern
from harness.process import run_python

EMPTY = ("no batch", "no queries", "no keys", "no sequences", "no packed keys")


def on_numpy(function, *arguments, **options):
    arguments, options = jax.tree.map(
        lambda x: np.array(x) if isinstance(x, jax.Array) else x, (arguments, options)
    )
    return function(*arguments, **options)


@pytest.mark.parametrize("name", ["window", "padded", *EMPTY])
def test_the_explicit_passes_give_pytorchs_bits(name):
    case = Case("cpu", torch.float16, out_dtype=torch.float32, **(KINDS | CORNERS)[name])
    tensors, sequences = case.tensors(), to_jax(case.sequences())
    arrays = to_jax(tensors)
    results = case.but(out_dtype=jnp.float32).run(*arrays[:3], **sequences)
    found = to_torch([*results, *case.backward(*arrays, **sequences)])
    for got, wanted in zip(found, [*tensors[3:5], *case.backward(*tensors)], strict=True):
        assert got.dtype == wanted.dtype and torch.equal(got, wanted)


@pytest.mark.parametrize(
    "fields",
    [
        {"k_starts": left_padding(range(6)), "form": "left padded", "sinks": True, "chunk": 50},
        {"page": None, "cache_rows": True, "tree": 8, "alibi": "sequence", "invariant": True},
        {"cache_dtype": FP8, "scales": "number", "bias": Pattern(spare=3), "window": (90, 0)},
        {"cache_dtype": FP8, "scales": "page"},
        {"kv_heads": 1, "dim": 96, "value_dim": 64, "latent": True},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_caches(fields):
    served = Served(Step("cpu", torch.bfloat16, **BATCHES["drafts"], **fields))
    arguments = to_jax(served.arguments | served.quantized_caches())
    if "latent" in fields:
        arguments["v_cache"] = fields["value_dim"]
    served.check(to_torch(served.call(**arguments)))


def test_an_append_leaves_the_caches_that_it_was_given():
    q, k, v = qkv(2, queries=3, keys=3)
    empty = jnp.zeros((2, 9, 2, 16))

    @jax.jit
    def step(cache, length):
        return cattn.cache_attention(q, cache, cache, length, k=k, v=v, return_lse=True), cache

    (out, lse, *caches), old = step(empty, 3)
    expect_close((out, lse), cattn.attention(q, k, v, causal=True, return_lse=True))
    wanted = [np.pad(x, [(0, 0), (0, 6), (0, 0), (0, 0)]) for x in (k, v)]
    expect_close(caches, wanted, 0)
    expect_close(list(cattn.append(empty, empty, k, v, 3)), wanted, 0)
    expect_close(list(cattn.append(*caches, k[:, :0], v[:, :0], 3)), wanted, 0)
    assert not np.any(old) and not np.any(empty)


def test_a_loop_over_a_latent_cache_never_copies_it():
    q, k, _ = qkv(5, 2, queries=1, keys=1)

    def decode(cache):
        def step(cache, each):
            out, cache, columns = cattn.cache_attention(each[0], cache, 8, each[2], k=each[1])
            assert columns == 8
            return cache, out

        return jax.lax.scan(step, cache, (q, k, np.arange(1, 6)))

    cache = jnp.zeros((2, 4096, 2, 16))
    compiled = jax.jit(decode, donate_argnums=0).lower(cache).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 8
    q, k = (np.asarray(x)[:, :, 0].swapaxes(0, 1) for x in (q, k))
    wanted = cattn.attention(q, k, k[..., :8], causal=True)
    expect_close(np.asarray(compiled(cache)[1])[:, :, 0].swapaxes(0, 1), wanted)


def test_each_form_of_a_seed():
    inputs = qkv(1)
    forms = [
        (7, 7),
        (jnp.int32(-7), -7),
        (jnp.array([7, -1]), (7, -1)),
        (np.array([2**40, 3]), (2**40, 3)),
        (jax.random.key(9), (0, 9)),
        (jax.random.PRNGKey(9), (0, 9)),
    ]
    for seed, same in forms:
        wanted = on_numpy(cattn.attention, *inputs, dropout=0.5, seed=same)
        expect_close(cattn.attention(*inputs, dropout=0.5, seed=seed), wanted, 0)


def test_other_dtypes_of_indices_and_of_addends():
    inputs, bias = qkv(2), np.where(np.arange(33) % 2, -1e300, -np.inf)
    options = {"bias": bias, "k_lengths": np.array([9, 30], np.uint64), "query_position": 0}
    wanted = on_numpy(cattn.attention, *inputs, **options)
    expect_close(cattn.attention(*inputs, **options), wanted, 0)
    with jax.enable_x64():
        options |= {"bias": jnp.asarray(bias), "k_lengths": jnp.asarray(options["k_lengths"])}
        expect_close(cattn.attention(*inputs, **options), wanted, 0)


def test_merging_is_attention_over_all_keys_with_its_gradients():
    def whole(q, k, v):
        return cattn.attention(q, k, v, causal=True, query_position=-2, return_lse=True)

    def merged(q, k, v):
        parts = [
            cattn.attention(q, k[:, at : at + 17], v[:, at : at + 17], causal=True,
                            query_position=-2 - at, return_lse=True)
            for at in (0, 17)
        ]  # fmt: skip
        return cattn.merge(*zip(*parts, strict=True))

    def with_gradients(function, *inputs):
        results, backward = jax.vjp(function, *inputs)
        return results, backward((normal(2, 20, 4, 16), normal(2, 4, 20)))

    run = jax.jit(with_gradients, static_argnums=0)
    expect_close(run(merged, *qkv(2)), run(whole, *qkv(2)))


def test_plans_and_summaries():
    inputs, mask = qkv(2), normal(20, 33) > 0
    for backward in (False, True):
        wanted = on_numpy(cattn.plan, *inputs, backward=backward)
        assert cattn.plan(*inputs, backward=backward) == wanted
    wanted = on_numpy(cattn.attention, *inputs, mask=mask)
    with jax.disable_jit():
        expect_close(cattn.attention(*inputs, mask=cattn.summarize(mask)), wanted, 0)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"k": np.ones((2, 33, 2, 15), "f")}, ValueError, r"k has shape \[2, 33, 2, 15\]"),
        ({"v": np.ones((33, 2, 16), "f")}, ValueError, r"v has shape \[33, 2, 16\]; it must be"),
        ({"v": np.ones((2, 33, 2, 16), "i")}, TypeError, "v has dtype int32"),
        ({"v": torch.ones(2, 33, 2, 16)}, TypeError, "v is a torch.Tensor; it must be a jax.Array"),
        ({"mask": np.ones((20, 34), bool)}, ValueError, r"broadcast to \[2, 4, 20, 33\]"),
        ({"mask": np.ones((20, 33), "f")}, TypeError, "goes in bias="),
        ({"bias": np.ones(33, "f"), "k_starts": [0, 1]}, ValueError, "can be read two ways"),
        ({"k_lengths": [1, 34]}, ValueError, r"k_lengths\[1\] is 34"),
        ({"k_lengths": [1, 2**32]}, ValueError, r"k_lengths\[1\] is 2147483647"),
        ({"window": (-1, 0)}, ValueError, r"window\[0\] is -1"),
        ({"softcap": True}, TypeError, "softcap is True"),
        ({"causal": [True]}, TypeError, "causal is a list"),
        ({"dropout": 0.1}, TypeError, "seed is None; with dropout JAX needs one"),
        ({"dropout": 0.1, "seed": np.ones(3, "i")}, TypeError, r"seed has shape \[3\]"),
        ({"out": np.ones(1)}, TypeError, "out is given, and JAX's arrays cannot be overwritten"),
        ({"out_dtype": np.float16}, TypeError, "out_dtype is float16"),
    ],
)
def test_errors_come_when_the_call_is_traced(changes, kind, message):
    q, k, v = qkv(2)
    with pytest.raises(kind, match=message):
        jax.eval_shape(lambda q: cattn.attention(q, **{"k": k, "v": v} | changes), q)


def test_errors_of_traced_values():
    inputs = qkv(2)
    with pytest.raises(TypeError, match=r"scale is a .*under jit is static"):
        jax.eval_shape(lambda scale: cattn.attention(*inputs, scale=scale), 0.5)
    with pytest.raises(ValueError, match="v_cache is 17"):
        cattn.cache_attention(*inputs[:2], 17, None)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"cattn: k_lengths\[1\] is 34"):
        cattn.attention(*inputs, k_lengths=jnp.array([1, 34])).block_until_ready()


def test_derivatives_that_there_are_not():
    q, k, v = qkv(1)
    attend = functools.partial(cattn.attention, k=k, v=v)
    gradient = jax.grad(lambda q: attend(q).sum())
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(attend, (q,), (q,))
    for function, x, message in [
        (gradient, q, "no second derivative"),
        (lambda q: cattn.cache_attention(q, k, v, 9), q, "a cache has no gradients"),
        (lambda q: cattn.attention(*cattn.quantize(q, k, v)), q, "FP8 has no gradients"),
        (lambda slopes: attend(q, alibi=slopes), normal(4), "alibi is differentiated"),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            jax.eval_shape(functools.partial(jax.vjp, function), x)


def test_a_program_serves_another_process(tmp_path):
    """Through the persistent cache, whose key is the program, and as an export."""
    program = f"""
        import os, sys
        os.environ["JAX_PLATFORMS"] = "cpu"
        import cattn
        assert "jax" not in sys.modules
        import dataclasses, jax, numpy as np, pathlib
        jax.config.update("jax_compilation_cache_dir", "{tmp_path}/cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events, path = [], pathlib.Path("{tmp_path}/exported")
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        x = np.random.randn(1, 70, 2, 16).astype("f")
        attend = jax.jit(lambda x, mask: cattn.attention(x, x, x, mask=mask, dropout=0.5, seed=3))
        mask = np.tri(70, dtype=bool)
        assert (attend(x, mask) == attend.__wrapped__(x, mask)).all()
    """
    hit = "assert ('/jax/compilation_cache/cache_hits' in events) == {}".format
    export = """
        checks = [jax.export.DisabledSafetyCheck.custom_call("cattn")]
        exported = jax.export.export(attend, disabled_checks=checks)(x, mask)
    """
    load = """
        loaded = dataclasses.replace(exported, mlir_module_serialized=path.read_bytes())
        assert (loaded.call(x, mask) == attend(x, mask)).all()
    """
    run_python(program, hit(False), export, "path.write_bytes(exported.mlir_module_serialized)")
    no_miss = "assert '/jax/compilation_cache/cache_misses' not in events"
    run_python(program, hit(True), no_miss, export, load)


def test_the_declared_abi_is_that_of_jaxlibs_header(repository, tool, execute, tmp_path):
    members = {
        "Extension Metadata_Extension": "size=extension_base.struct_size kind=extension_base.type",
        "MetadataRequest Metadata_Extension": "metadata",
        "Version Api_Version": "head.size=struct_size major=major_version minor=minor_version",
        "Metadata Metadata": "version=api_version traits",
        "ErrorRequest Error_Create_Args": "message code=errc",
        "StreamRequest Stream_Get_Args": "context=ctx stream",
        "DeviceRequest DeviceOrdinal_Get_Args": "context=ctx ordinal=device_ordinal",
        "Api Api": "create_error=XLA_FFI_Error_Create get_stream=XLA_FFI_Stream_Get "
        "get_device=XLA_FFI_DeviceOrdinal_Get",
        "Buffer Buffer": "data shape=dims",
        "Buffers Args": "count=size buffers=args",
        "Buffers Rets": "count=size buffers=rets",
        "String ByteSpan": "bytes=ptr size=len",
        "Attributes Attrs": "count=size kinds=types kinds[0]=types[0] names values=attrs",
        "Frame CallFrame": "head.extension=extension_start api context=ctx operands=args "
        "results=rets attributes=attrs",
    }
    numbers = """MAJOR=API_MAJOR METADATA=Extension_Metadata STRING=AttrType_STRING
        FITS_IN_GRAPHS=HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE INTERNAL=Error_Code_INTERNAL
        INVALID=Error_Code_INVALID_ARGUMENT EXHAUSTED=Error_Code_RESOURCE_EXHAUSTED
        UNIMPLEMENTED=Error_Code_UNIMPLEMENTED"""
    claims = ["XLA_MINOR <= XLA_FFI_API_MINOR"]
    claims += [f"XLA_{x} == XLA_FFI_{y}" for x, y in re.findall(r"(\w+)=(\w+)", numbers)]
    for structs, pairs in members.items():
        ours, theirs = "Xla{} XLA_FFI_{}".format(*structs.split()).split()
        if ours.endswith("Request"):  # XLA checks the size that it is told
            claims.append(f"sizeof({ours}) >= {theirs}_STRUCT_SIZE")
        for x, *_, y in (pair.split("=") * 2 for pair in pairs.split()):
            claims.append(f"sizeof((({ours} *)0)->{x}) == sizeof((({theirs} *)0)->{y})")
            if "[" not in x:
                claims.append(f"offsetof({ours}, {x}) == offsetof({theirs}, {y})")
    lines = ['#include "xla.h"', '#include "xla/ffi/api/c_api.h"']
    source = tmp_path / "abi.cc"
    source.write_text("\n".join([*lines, *(f"static_assert({x});" for x in claims)]))
    folders = [f"-I{repository}/python/extension", f"-isystem{jax.ffi.include_dir()}"]
    execute(tool("c++"), "-std=c++17", "-fsyntax-only", "-fpermissive", "-w", *folders, source)


@pytest.mark.parametrize("latent", [False, True])
def test_quantised_blocks_come_back_as_numpy_writes_them(latent):
    q, k, v = (np.random.default_rng(i).normal(size=(2, 3, 1, 64)).astype("f4") for i in range(3))
    k_cache, v_cache = (cattn.QuantBlocks(np.zeros((2, 8, 1, 68), "u1"), "q8_0") for _ in "kv")
    arrays = jax.tree.map(jnp.array, (q, k_cache, v_cache, k, None if latent else v))

    @jax.jit
    def step(q, k_cache, v_cache, k, v):
        return cattn.cache_attention(q, k_cache, 32 if latent else v_cache, 4, k=k, v=v)[:2]

    out, new = step(*arrays)
    if latent:
        v_cache, v = cattn.QuantBlocks(k_cache.data[..., :34], "q8_0"), None
    np.testing.assert_array_equal(out, cattn.cache_attention(q, k_cache, v_cache, 4, k=k, v=v))
    np.testing.assert_array_equal(new.data, k_cache.data)
    assert new.format == "q8_0"
