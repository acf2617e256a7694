"""The stand-ins have the originals' names, in their order, with their defaults."""

import inspect

import torch

from harness.stand_ins import (
    apply_rotary,
    bert_padding,
    fa2,
    fa3,
    flash_attn,
    rotary,
)

COMMON = """dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0
    alibi_slopes=None deterministic=False return_attn_probs=False"""
VARLEN = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
PUBLIC = {
    "flash_attn_func": f"q k v {COMMON}",
    "flash_attn_kvpacked_func": f"q kv {COMMON}",
    "flash_attn_qkvpacked_func": f"qkv {COMMON}",
    "flash_attn_varlen_func": f"q k v {VARLEN} {COMMON} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {VARLEN} {COMMON}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {COMMON}",
    "flash_attn_with_kvcache": """q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None
        cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None
        softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True
        alibi_slopes=None num_splits=0 return_softmax_lse=False""",
}

RULES = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
GIVEN = "dout q k v out softmax_lse dq dk dv"
OPERATORS = {
    "_flash_attn_forward": f"q k v {RULES} return_softmax",
    "_flash_attn_varlen_forward": f"""q k v {VARLEN} dropout_p softmax_scale causal
        window_size_left=-1 window_size_right=-1 softcap=0.0 alibi_slopes=None return_softmax=False
        block_table=None leftpad_k=None seqused_k=None zero_tensors=False num_splits=0""",
    "_flash_attn_backward": f"{GIVEN} {RULES} deterministic rng_state=None",
    "_flash_attn_varlen_backward": f"""{GIVEN} {VARLEN} {RULES} deterministic rng_state=None
        zero_tensors=False""",
}

DESCALES = "q_descale=None k_descale=None v_descale=None"
WINDOW = "window_size=(-1,-1) attention_chunk=0"
TAIL = f"""softmax_scale=None causal=False qv=None {DESCALES} {WINDOW} softcap=0.0 num_splits=1
    pack_gqa=None deterministic=False sm_margin=0 return_attn_probs=False"""
THIRD = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_varlen_func": f"q k v {VARLEN} seqused_q=None seqused_k=None {TAIL}",
    "flash_attn_qkvpacked_func": f"""qkv softmax_scale=None causal=False {DESCALES} {WINDOW}
        softcap=0.0 deterministic=False num_heads_q=None sm_margin=0 return_attn_probs=False""",
    "flash_attn_with_kvcache": f"""q k_cache v_cache k=None v=None qv=None rotary_cos=None
        rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None
        cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES}
        softmax_scale=None causal=False {WINDOW} softcap=0.0 rotary_interleaved=True
        scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False""",
    "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
    "get_scheduler_metadata": f"""batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv
        headdim cache_seqlens qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None
        cu_seqlens_k_new=None cache_leftpad=None page_size=None max_seqlen_k_new=0 causal=False
        {WINDOW} has_softcap=False num_splits=0 pack_gqa=None sm_margin=0""",
}

HELPERS = {
    fa3._flash_attn_forward: f"""q k v k_new=None v_new=None qv=None out_=None cu_seqlens_q=None
        cu_seqlens_k=None cu_seqlens_k_new=None seqused_q=None seqused_k=None max_seqlen_q=None
        max_seqlen_k=None page_table=None kv_batch_idx=None leftpad_k=None rotary_cos=None
        rotary_sin=None seqlens_rotary=None {DESCALES} softmax_scale=None causal=False
        window_size_left=-1 window_size_right=-1 attention_chunk=0 softcap=0.0
        rotary_interleaved=True scheduler_metadata=None num_splits=1 pack_gqa=None sm_margin=0""",
    fa3._flash_attn_backward: """dout q k v out softmax_lse cu_seqlens_q=None cu_seqlens_k=None
        sequed_q=None sequed_k=None max_seqlen_q=None max_seqlen_k=None dq=None dk=None dv=None
        softmax_scale=None is_causal=False window_size_left=-1 window_size_right=-1 softcap=0.0
        deterministic=False sm_margin=0""",
    fa2._get_block_size_n: "device head_dim is_dropout is_causal",
    bert_padding.unpad_input: "hidden_states attention_mask unused_mask=None",
    bert_padding.pad_input: "hidden_states indices batch seqlen",
    bert_padding.index_first_axis: "input indices",
    bert_padding.index_put_first_axis: "values indices first_axis_dim",
    bert_padding.unpad_input_for_concatenated_sequences: "hidden_states attention_mask_in_length",
    rotary.apply_rotary_emb_func: """x cos sin interleaved=False inplace=False seqlen_offsets=0
        cu_seqlens=None max_seqlen=None""",
    rotary.apply_rotary_emb_qkv_: """qkv cos sin cos_k=None sin_k=None interleaved=False
        seqlen_offsets=0 num_heads_q=None""",
    rotary.apply_rotary_emb_kv_: "kv cos sin interleaved=False seqlen_offsets=0",
    rotary.apply_rotary_emb_torch: "x cos sin interleaved=False",
    rotary.RotaryEmbedding: "dim base=10000.0 interleaved=False scale_base=None device=None",
    apply_rotary: """x cos sin seqlen_offsets=0 cu_seqlens=None max_seqlen=None interleaved=False
        inplace=False conjugate=False""",
}


def spelt(function):
    parameters = inspect.signature(function).parameters.values()
    assert {x.kind for x in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    return [str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters]


def test_public_functions():
    assert flash_attn.__version__ == "2.8.3"
    for name, wanted in PUBLIC.items():
        assert getattr(flash_attn, name) is getattr(fa2, name)
        assert spelt(getattr(fa2, name)) == wanted.split(), name


def test_private_operators():
    for name, wanted in OPERATORS.items():
        assert spelt(getattr(fa2, name)._init_fn) == wanted.split(), name
        operator = getattr(torch.ops.flash_attn, name)
        assert getattr(fa2, f"_wrapped{name}") is operator
        arguments = operator.default._schema.arguments
        assert [x.name for x in arguments] == [x.partition("=")[0] for x in wanted.split()]


def test_flash_attention_3():
    for name, wanted in THIRD.items():
        assert getattr(fa3, name).__module__ == "flash_attn_3.flash_attn_interface"
        assert spelt(getattr(fa3, name)) == wanted.split(), name


def test_helpers():
    for function, wanted in HELPERS.items():
        assert spelt(function) == wanted.split(), function
