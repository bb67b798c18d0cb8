"""--format gguf: a file for llama.cpp, and beside it a Modelfile for Ollama."""

import os
from pathlib import Path

import gguf
import numpy as np

from distgpt.data.bpe import BYTE_TOKENS, SPACE
from distgpt.data.split import LONGEST_SHORT
from distgpt.data.vocabulary import BOS, EOS
from distgpt.errors import InputError
from distgpt.export.tensors import Array, tensors_of
from distgpt.model.layers import EPSILON
from distgpt.model.rope import THETA
from distgpt.runs.checkpoint import Checkpoint, Description
from distgpt.settings import Sampling
from distgpt.system.files import staged_output

MAX_WRITTEN = 300  # tokens. A model of long files almost never ends by itself.


def write_files(checkpoint: Checkpoint, out: Path) -> list[Path]:
    out = out / "model.gguf" if out.is_dir() else out
    if os.path.lexists(out):
        raise InputError(f"{out} already exists. Use another --out.")
    if '"' in out.name or not out.name.isprintable():
        raise InputError(
            "A Modelfile cannot name a file with quotes or control characters. Use another --out."
        )
    text = modelfile(checkpoint.description, out.name).encode()
    beside = _place_for(text, out)
    with staged_output(beside) as written, staged_output(out) as model:
        written.write_bytes(text)
        write_model(checkpoint, model)
    return [out, beside]


def _place_for(text: bytes, model: Path) -> Path:
    """The folder's Modelfile may be another model's, or one that the user has edited."""
    for path in (model.with_name("Modelfile"), model.with_name(f"{model.stem}.Modelfile")):
        if path != model and (not os.path.lexists(path) or (path.is_file() and path.read_bytes() == text)):
            return path
    raise InputError(f"{path} already exists. Use another --out.")


def write_model(checkpoint: Checkpoint, path: Path) -> None:
    shape = checkpoint.description.shape
    writer = gguf.GGUFWriter(path, "arcee")
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(4 * shape.width)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_dimension_count(shape.width // shape.heads)
    writer.add_rope_freq_base(THETA)
    add_vocabulary(writer, checkpoint.description)
    for _, name, values in tensors_of(checkpoint.state.weights, shape):
        is_rotated = name.endswith(("attn_q", "attn_k"))
        writer.add_tensor(
            f"{name}.weight", np.ascontiguousarray(paired(values, shape.heads) if is_rotated else values)
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def paired(rows: Array, heads: int) -> Array:
    """Our RoPE pairs a head's dimension j with j + half. llama.cpp's pairs neighbours."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def add_vocabulary(writer: gguf.GGUFWriter, description: Description) -> None:
    """Sub-words are SentencePiece's BPE. Characters are its unigram kind, which needs no byte tokens."""
    vocabulary = description.vocabulary
    kinds = dict.fromkeys((BOS, EOS), gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(BYTE_TOKENS, gguf.TokenType.BYTE)
    tokens = [token.replace(" ", SPACE) for token in vocabulary.tokens]
    if SPACE in vocabulary.ids:  # User-defined tokens are read and written as they are.
        kinds |= dict.fromkeys((" ", SPACE), gguf.TokenType.USER_DEFINED)
        tokens = list(vocabulary.tokens)
    writer.add_tokenizer_model("llama" if vocabulary.is_subword else "t5")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in vocabulary.tokens])
    writer.add_token_scores([float(-index if vocabulary.is_subword else 0) for index in range(len(tokens))])
    writer.add_bos_token_id(vocabulary.bos)
    writer.add_eos_token_id(vocabulary.eos)
    writer.add_pad_token_id(vocabulary.eos)
    writer.add_unk_token_id(vocabulary.bos)  # Not a character: llama.cpp would merge its repetitions.
    writer.add_add_bos_token(description.starts_at_bos)
    writer.add_add_eos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_remove_extra_whitespaces(False)


def modelfile(description: Description, name: str) -> str:
    """Ollama's defaults are for chat models, and a repeat penalty ruins a small vocabulary."""
    parameters = {
        "temperature": Sampling.temperature,
        "top_k": 0,
        "top_p": 1,
        "repeat_penalty": 1,
        "num_ctx": description.shape.context,
        "num_keep": 0,  # When the context is full, Ollama slides it.
        "num_predict": LONGEST_SHORT if description.short_documents else MAX_WRITTEN,
        "num_thread": 1,  # With models this small, more threads mostly wait for each other.
    }
    lines = [f'FROM "./{name}"', 'TEMPLATE "{{ .Prompt }}"']
    return "\n".join([*lines, *(f"PARAMETER {key} {value}" for key, value in parameters.items()), ""])
