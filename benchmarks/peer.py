"""A PyTorch process that warms up once, and then measures itself whenever a line of input asks.

peer.py JOB WORKLOAD SETTING    each line in: seconds to run; each line out: tokens a second
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from harness import Workload
from peer_model import GPT
from torch import distributed

Step = Callable[[], int]  # does some work, and returns how many tokens it was for


def windows(text: torch.Tensor, count: int, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = text[torch.randint(len(text) - context, (count, 1)) + torch.arange(context + 1)]
    return tokens[:, :-1], tokens[:, 1:].contiguous()


def training(model: Any, load: Workload, compiled: bool, precision: Any) -> Step:
    text, parameters = torch.randint(load.vocabulary, (1_000_000,)), list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.1, fused=True)
    share = load.batch
    model = torch.compile(model) if compiled else model
    if distributed.is_initialized():
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
        share = load.batch * (rank + 1) // ranks - load.batch * rank // ranks
        model = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, forward_sync_buffers=False
        )

    def step() -> int:
        with precision:
            loss = model(*windows(text, share, load.context))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return load.batch * load.context

    return step


def scoring(model: Any, load: Workload, compiled: bool, precision: Any) -> Step:
    text = torch.randint(load.vocabulary, (1_000_000,))
    model = torch.compile(model.eval()) if compiled else model.eval()

    def step() -> int:
        with torch.inference_mode(), precision:
            model(*windows(text, load.batch, load.context))
        return load.batch * load.context

    return step


def sampling(model: Any, load: Workload, compiled: bool, precision: Any, cached: bool = False) -> Step:
    """`batch` samples of `length` characters. A full cache drops its oldest quarter, as distgpt's does."""
    size = (load.batch, load.heads, load.context, load.width // load.heads)
    kind = torch.bfloat16 if precision._enabled else torch.float32
    cache = [(torch.zeros(size, dtype=kind), torch.zeros(size, dtype=kind)) for _ in range(load.layers)]
    model = torch.compile(model.eval(), dynamic=True) if compiled else model.eval()

    def step() -> int:
        tokens, past, fresh = torch.zeros(load.batch, 1, dtype=torch.long), 0, 1
        with torch.inference_mode(), precision:
            for _ in range(load.length):
                logits = (
                    model(tokens[:, -fresh:], None, cache, past)
                    if cached
                    else model(tokens[:, -load.context :])
                )
                tokens = torch.cat([tokens, torch.multinomial((logits.float() / 0.8).softmax(-1), 1)], 1)
                past, fresh = (
                    (past + fresh, 1) if past + fresh < load.context else (0, load.context * 3 // 4 + 1)
                )
        return load.batch * load.length

    return step


JOBS: dict[str, Callable[..., Step]] = {
    "train": training,
    "score": scoring,
    "sample": sampling,
    "sample-cached": lambda *arguments: sampling(*arguments, cached=True),
}


def timed(step: Step, count: int) -> tuple[int, float]:
    began = time.perf_counter()
    return sum(step() for _ in range(count)), time.perf_counter() - began


def main(job: str, workload: str, setting: str) -> None:
    load, words = Workload(**json.loads(workload)), setting.split()
    torch.set_flush_denormal(True)
    if "threads" not in words:
        torch.set_num_threads(1)
    if "DDP" in words:
        distributed.init_process_group(
            "gloo", os.environ["STORE"], rank=int(os.environ["RANK"]), world_size=int(os.environ["RANKS"])
        )
    precision = torch.autocast("cpu", torch.bfloat16, enabled="bf16" in words)
    step = JOBS[job](GPT(load), load, "compiled" in words, precision)
    step()
    pace = torch.tensor(timed(step, 1)[1])
    if pace < 0.05 and "DDP" not in words:
        pace = torch.tensor(timed(step, 10)[1] / 10)
    if "DDP" in words:  # All ranks must take the same number of steps.
        distributed.all_reduce(pace, distributed.ReduceOp.MIN)
    print("ready", flush=True)
    for line in sys.stdin:
        tokens, seconds = timed(step, max(1, round(float(line) / pace.item())))
        print(tokens / seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
