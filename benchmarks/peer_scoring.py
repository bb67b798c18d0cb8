"""PyTorch scoring the lines of a file with a run's own weights, whenever a line of input asks.

peer_scoring.py RUN FILE    each line in: [setting, lines]; each line out: [seconds, log-probabilities]

Lines of equal length form a batch, so nothing is padded. The time includes tokenising.
"""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Workload
from peer_model import GPT

import distgpt
from distgpt.export.tensors import as_array


def twin_of(ours: distgpt.TrainedModel) -> GPT:
    shape, weights = ours.model.shape, ours.model.weights
    model = GPT(Workload(shape.layers, shape.heads, shape.width, shape.context, 1, shape.vocabulary))
    linears = [(model.head, weights.head)]
    for theirs, block in zip(model.blocks, weights.blocks, strict=True):
        linears += zip(
            (theirs.qkv, theirs.out, theirs.up, theirs.down),
            (block.qkv, block.attention_out, block.mlp_in, block.mlp_out),
            strict=True,
        )
    model.tokens.weight.data = torch.tensor(as_array(weights.tokens))
    for linear, matrix in linears:
        linear.weight.data = torch.tensor(as_array(matrix)).T.contiguous()
    return model.eval()


def log_probs(score: Any, ids: dict[int, int], texts: list[str], batch_tokens: int) -> list[float]:
    """In `ids`, NUL stands for <BOS> and a newline for <EOS>."""
    by_length, result = defaultdict(list), torch.empty(len(texts))
    for number, text in enumerate(texts):
        by_length[len(text)].append(number)
    for length, numbers in by_length.items():
        joined = "\0" + "\n\0".join([texts[number] for number in numbers]) + "\n"
        flat = np.frombuffer(joined.translate(ids).encode("utf-16-le"), np.uint16).astype(np.int64)
        batches = torch.from_numpy(flat).view(-1, length + 2).split(max(1, batch_tokens // (length + 1)))
        result[numbers] = torch.cat([score(b[:, :-1].contiguous(), b[:, 1:].contiguous()) for b in batches])
    return result.tolist()


def main(run: str, file: str) -> None:
    torch.set_flush_denormal(True)
    ours, texts = distgpt.load(run, engine="python"), Path(file).read_text(encoding="utf-8").splitlines()
    ids = {ord(token): index for token, index in ours.vocabulary.ids.items() if len(token) == 1}
    ids |= {0: ours.vocabulary.bos, ord("\n"): ours.vocabulary.eos}
    eager = twin_of(ours).log_probs
    modes = {"eager": eager, "compiled": torch.compile(eager, dynamic=True)}
    for line in sys.stdin:
        setting, count = json.loads(line)
        precision, mode, batch_tokens = setting.split()
        began = time.perf_counter()
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            scores = log_probs(modes[mode], ids, texts[:count], int(batch_tokens))
        print(json.dumps([time.perf_counter() - began, scores]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
