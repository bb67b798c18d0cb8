"""The loss of OpenAI's GPT-2 (124 million parameters) on a file of equally long passages.

python benchmarks/gpt2.py novels/validation.txt

It needs PyTorch and transformers, which downloads the model. Each passage is read by itself, from its
start. With more --characters than the file has, it is read in consecutive windows, as `distgpt eval` does.
"""

import argparse
import math
from itertools import batched
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--characters", type=int, default=3001, help="in a passage, with its last newline")
    arguments = parser.parse_args()
    text = arguments.file.read_text(encoding="utf-8")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)

    nats = 0.0
    for start in range(0, len(text), arguments.characters):
        ids = tokenizer(text[start : start + arguments.characters]).input_ids
        for window in batched(ids, model.config.n_positions - 1, strict=False):
            tokens = torch.tensor([[tokenizer.bos_token_id, *window]])
            with torch.inference_mode():
                nats += model(tokens, labels=tokens).loss.item() * len(window)
    print(f"{nats / len(text) / math.log(2):.4f} bits a character, on {len(text):,} characters")


if __name__ == "__main__":
    main()
