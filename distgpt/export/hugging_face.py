"""--format hf: a folder that transformers loads with its own code."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from distgpt.data.vocabulary import BOS, EOS, Vocabulary
from distgpt.errors import InputError
from distgpt.export.tensors import tensors_of
from distgpt.model.layers import EPSILON
from distgpt.model.rope import THETA
from distgpt.runs.checkpoint import Checkpoint, Description
from distgpt.system.files import staged_output


def write_folder(checkpoint: Checkpoint, out: Path) -> list[Path]:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists, and is not an empty folder. Use another --out.")
    description = checkpoint.description
    tensors = {
        f"{tensor.hf_name}.weight": np.ascontiguousarray(tensor.values)
        for tensor in tensors_of(checkpoint.state.weights, description.shape)
    }
    with staged_output(out) as folder:
        folder.mkdir()
        (folder / "model.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        for content in (config, generation_config, tokenizer, tokenizer_config):
            text = json.dumps(content(description), ensure_ascii=False, indent=2)
            (folder / f"{content.__name__}.json").write_text(text + "\n", encoding="utf-8")
    return [out]


def config(description: Description) -> dict[str, Any]:
    shape, vocabulary = description.shape, description.vocabulary
    return {
        "architectures": ["ArceeForCausalLM"],
        "model_type": "arcee",
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": 4 * shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "head_dim": shape.width // shape.heads,
        "max_position_embeddings": shape.context,
        "hidden_act": "relu2",
        "rms_norm_eps": EPSILON,
        "rope_theta": float(THETA),
        "tie_word_embeddings": False,
        "bos_token_id": vocabulary.bos,
        "eos_token_id": vocabulary.eos,
        "torch_dtype": "float32",
    }


def generation_config(description: Description) -> dict[str, Any]:
    vocabulary = description.vocabulary
    return {
        "bos_token_id": vocabulary.bos,
        "eos_token_id": vocabulary.eos,
        "pad_token_id": vocabulary.eos,
        "suppress_tokens": [vocabulary.bos],
        "max_length": description.shape.context + 1,  # transformers does not slide the window, as we do.
    }


def tokenizer(description: Description) -> dict[str, Any]:
    vocabulary = description.vocabulary
    opening = [{"SpecialToken": {"id": BOS, "type_id": 0}}] if description.starts_at_bos else []
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    newlines = {"type": "Replace", "pattern": {"Regex": r"\r\n?"}, "content": "\n"}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary.ids[marker], "content": marker, "special": True, **plain}
            for marker in (BOS, EOS)
        ],
        "normalizer": {"type": "Sequence", "normalizers": [newlines, {"type": "NFC"}]},
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [*opening, first],
            "pair": [*opening, first, second],
            "special_tokens": {BOS: {"id": BOS, "ids": [vocabulary.bos], "tokens": [BOS]}},
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "vocab": vocabulary.ids,
            "merges": merges(vocabulary),
            "byte_fallback": vocabulary.is_subword,
            # No such token exists, so an unknown character is an error. Otherwise it would vanish.
            "unk_token": "<unknown character>",
        },
    }


def merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Each pair of tokens that spells a third, in that one's order. Characters have none."""
    return [
        (token[:cut], token[cut:])
        for token, length in zip(vocabulary.tokens, vocabulary.lengths, strict=True)
        for cut in range(1, length)
        if token[:cut] in vocabulary.ids and token[cut:] in vocabulary.ids
    ]


def tokenizer_config(description: Description) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": EOS,
        "padding_side": "left",
        "model_max_length": description.shape.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,  # The text "<EOS>" is five characters.
        "clean_up_tokenization_spaces": False,
    }
