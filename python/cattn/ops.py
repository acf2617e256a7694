"""The PyTorch operators, `cattn::attention` and the others of `__all__`.

Importing this module registers them, as does the first call with a tensor. Compilers, exporters and
dispatch modes see cattn as these. Each overload is one row below, in the notation of `Operator`.

Exported programs hold their schemas, so a row only grows, at its end. An overload's results never
change, and one that writes nothing stays so: another result, or a write, is another row. Random
state comes in as an argument.
"""

from cattn._fields import CAPTURED
from cattn.torch import autograd, direct, kernels, vmap
from cattn.torch import merge as merging
from cattn.torch.kernels import APPEND, BACKWARD, FORWARD, JVP, STATISTICS_FORWARD, TRAINING_FORWARD
from cattn.torch.operator import define, register

__all__ = [
    "append",
    "attention",
    "attention_backward",
    "attention_backward_all",
    "attention_backward_functions",
    "attention_backward_into",
    "attention_fp8",
    "attention_functions",
    "attention_into",
    "attention_into_functions",
    "attention_jvp",
    "attention_jvp_functions",
    "attention_statistics",
    "attention_training",
    "cache_attention",
    "cache_attention_fp8",
    "cache_attention_functions",
    "cache_attention_statistics",
    "cache_attention_step",
    "cache_attention_step_functions",
    "cache_attention_step_into",
    "cache_attention_step_into_functions",
    "cache_attention_step_statistics",
    "merge",
    "quantize",
    "summarize",
    "summarize_mask_mod",
]

_PASS = """q_offsets k_offsets q_lengths k_lengths q_starts k_starts causal scale window_left
    window_right chunk query_position invariant deterministic bias sinks alibi bias_summary mask
    mask_summary block_mask seed_array block_queries block_keys softcap dropout seed seed_offset"""
_OVER_A_CACHE = """out_dtype q_offsets q_lengths k_lengths q_starts k_starts page_table cache_rows
    k_scale v_scale tree_mask sinks alibi softcap causal scale window_left window_right chunk
    invariant | cache_scale_block k_length mask mask_summary bias block_mask block_queries
    block_keys k_format v_format"""
_STEP = f"""k_cache!* v_cache!* k! v found_k_scale* found_v_scale* cos sin slots positions
    interleaved column {_OVER_A_CACHE}"""
_Q, _K, _V = (f"{x}! {x}_scale! {x}_block" for x in "qkv")
_SAVED = "q! k! v! out! lse! dout!"
_REMAINDERS = "out_remainder lse_remainder"
_APPEND = """k_cache!* v_cache* q=rotated_q* offsets=q_offsets lengths=q_lengths k_lengths
    starts=q_starts k_starts page_table cache_rows k_scale v_scale k! v cos sin slots positions
    interleaved column | cache_scale_block found_k_scale* found_v_scale* k_length k_format
    v_format"""
_FP8_OR_CACHE = """dtype q_scale q_block k_scale k_block v_scale v_block k_cache v_cache page_table
    cache_rows tree_mask cache_scale_block k_length"""
_FP8_QUERIES = "dtype q_scale q_block"
_WANTED = "return_row_max return_key_totals return_weights"
_STATISTICS = "row_max key_totals weights"
_INTO = f"q! out!* | k v out_dtype {_FP8_OR_CACHE} {_PASS} k_format v_format"
_ANY_FORWARD = f"""q! k! v! | out_dtype {_PASS} {_FP8_QUERIES} k_scale k_block v_scale v_block
    return_remainders {_WANTED}"""
_JVP = f"q! k! v! | tq tk tv tbias tsinks out_dtype {_PASS} return_remainders"

attention = define("attention", f"q! k! v! | out_dtype {_PASS}", "out lse", FORWARD)
attention_training = define(
    "attention.training",
    f"q! k! v! | out_dtype {_PASS}",
    f"out lse {_REMAINDERS}",
    TRAINING_FORWARD,
)
attention_into = define("attention.into", _INTO, "lse", FORWARD)
attention_fp8 = define(
    "attention_fp8", f"{_Q} {_K} {_V} dtype! | out_dtype {_PASS}", "out lse", FORWARD
)
attention_statistics = define(
    "attention.statistics",
    _ANY_FORWARD,
    f"out lse {_REMAINDERS} {_STATISTICS}",
    STATISTICS_FORWARD,
)
attention_jvp = define("attention_jvp", _JVP, f"out lse {_REMAINDERS} tout tlse", JVP)
attention_backward = define(
    "attention_backward", f"{_SAVED} | dlse {_PASS} {_REMAINDERS}", "dq dk dv", BACKWARD
)
attention_backward_all = define(
    "attention_backward.all",
    f"{_SAVED} dlse with_dbias with_dsinks | {_PASS} {_REMAINDERS}",
    "dq dk dv dbias dsinks",
    BACKWARD,
)
attention_backward_into = define(
    "attention_backward.into",
    f"{_SAVED} dq!* dk!* dv!* | dbias* dsinks* dlse {_PASS}",
    "",
    BACKWARD,
)
cache_attention = define(
    "cache_attention", f"q! k_cache! v_cache! {_OVER_A_CACHE}", "out lse", FORWARD
)
cache_attention_step = define("cache_attention.step", f"q! {_STEP}", "out lse", FORWARD)
cache_attention_step_into = define("cache_attention.step_into", f"q! out!* {_STEP}", "lse", FORWARD)
cache_attention_fp8 = define(
    "cache_attention_fp8", f"{_Q} dtype! k_cache! v_cache! {_OVER_A_CACHE}", "out lse", FORWARD
)
cache_attention_statistics = define(
    "cache_attention.statistics",
    f"q! k_cache! v_cache! {_OVER_A_CACHE} {_FP8_QUERIES} {_WANTED}",
    f"out lse {_STATISTICS}",
    STATISTICS_FORWARD,
)
cache_attention_step_statistics = define(
    "cache_attention.step_statistics",
    f"q! {_STEP} {_WANTED}",
    f"out lse {_STATISTICS}",
    STATISTICS_FORWARD,
)
append = define("append", _APPEND, "", APPEND)


def _with_functions(row: str) -> str:
    """A list of tensors can have no default."""
    return row.replace("|", "score_mod captured[] mask_mod mask_captured[] | mask_mod_summary")


# A call with a score or mask function goes to one of these, from the rows that it serves.
attention_functions = define(
    "attention.functions",
    _with_functions(_ANY_FORWARD),
    f"out lse {_REMAINDERS} {_STATISTICS}",
    STATISTICS_FORWARD,
    serves="attention attention_fp8 attention.statistics",
)
attention_into_functions = define(
    "attention.into_functions", _with_functions(_INTO), "lse", FORWARD, serves="attention.into"
)
attention_jvp_functions = define(
    "attention_jvp.functions",
    _with_functions(_JVP),
    f"out lse {_REMAINDERS} tout tlse",
    JVP,
    serves="attention_jvp",
)
attention_backward_functions = define(
    "attention_backward.functions",
    _with_functions(
        f"{_SAVED} dlse with_dbias with_dsinks with_dcaptured[] | {_PASS} {_REMAINDERS}"
    ),
    "dq dk dv dbias dsinks " + " ".join(f"d{name}" for name in CAPTURED),
    BACKWARD,
    serves="attention_backward attention_backward.all",
)
cache_attention_functions = define(
    "cache_attention.functions",
    _with_functions(f"q! k_cache! v_cache! {_OVER_A_CACHE} {_FP8_QUERIES} {_WANTED}"),
    f"out lse {_STATISTICS}",
    STATISTICS_FORWARD,
    serves="cache_attention cache_attention_fp8 cache_attention.statistics",
)
cache_attention_step_functions = define(
    "cache_attention.step_functions",
    _with_functions(f"q! {_STEP} {_WANTED}"),
    f"out lse {_STATISTICS}",
    STATISTICS_FORWARD,
    serves="cache_attention.step cache_attention.step_statistics",
)
cache_attention_step_into_functions = define(
    "cache_attention.step_into_functions",
    _with_functions(f"q! out!* {_STEP}"),
    "lse",
    FORWARD,
    serves="cache_attention.step_into",
)
summarize_mask_mod = define(
    "summarize.mask_mod",
    """q! k! mask_mod! mask_captured[] | q_offsets k_offsets q_lengths k_lengths q_starts k_starts
    query_position""",
    "mask_mod_summary",
    kernels.MASK_MOD_SUMMARY,
)

_DIFFERENTIABLE = (
    "attention",
    "attention.training",
    "attention.statistics",
    "attention_jvp",
    "attention_backward",
    "attention_backward.all",
)
autograd.register(*_DIFFERENTIABLE)
_WITH_FUNCTIONS = ("attention.functions", "attention_jvp.functions", "attention_backward.functions")
autograd.register_passes(*_WITH_FUNCTIONS)
vmap.register(*_DIFFERENTIABLE, *_WITH_FUNCTIONS)

# These take no problem.
merge = merging.operator
quantize = register(
    "quantize(Tensor x, int block, bool rotate) -> (Tensor data, Tensor scale)",
    direct.quantize,
    direct.new_quantized,
)
summarize = register(
    "summarize(Tensor mask_or_bias) -> Tensor", direct.summarize, kernels.summary_shape
)
