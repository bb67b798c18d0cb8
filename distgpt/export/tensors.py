"""Our weights as Arcee's tensors: a row for each output, and an explicit gain of one in each RMSNorm."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distgpt.model.matrix import Floats, Matrix
from distgpt.model.parameters import Shape, weights_in

Array = NDArray[np.float32]


class Tensor(NamedTuple):
    hf_name: str
    gguf_name: str
    values: Array


def as_array(m: Matrix) -> Array:
    return np.asarray(m.data[: m.rows * m.cols], np.float32).reshape(m.rows, m.cols)


def tensors_of(flat: Floats, shape: Shape) -> Iterator[Tensor]:
    weights, gain = weights_in(flat, shape), np.ones(shape.width, np.float32)
    yield Tensor("model.embed_tokens", "token_embd", as_array(weights.tokens))
    for layer, block in enumerate(weights.blocks):
        queries, keys, values = np.split(as_array(block.qkv).T, 3)
        for hf_name, gguf_name, array in (
            ("input_layernorm", "attn_norm", gain),
            ("self_attn.q_proj", "attn_q", queries),
            ("self_attn.k_proj", "attn_k", keys),
            ("self_attn.v_proj", "attn_v", values),
            ("self_attn.o_proj", "attn_output", as_array(block.attention_out).T),
            ("post_attention_layernorm", "ffn_norm", gain),
            ("mlp.up_proj", "ffn_up", as_array(block.mlp_in).T),
            ("mlp.down_proj", "ffn_down", as_array(block.mlp_out).T),
        ):
            yield Tensor(f"model.layers.{layer}.{hf_name}", f"blk.{layer}.{gguf_name}", array)
    yield Tensor("model.norm", "output_norm", gain)
    yield Tensor("lm_head", "output", as_array(weights.head).T)
