"""The peer: distgpt's model in PyTorch, written for speed."""

import torch
from harness import Workload
from torch import Tensor, nn
from torch.nn import functional

Cache = list[tuple[Tensor, Tensor]]


def rmsnorm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-5)


class Block(nn.Module):
    def __init__(self, load: Workload) -> None:
        super().__init__()
        self.load, width = load, load.width
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.drop = nn.Dropout(load.dropout) if load.dropout else nn.Identity()

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: tuple[Tensor, Tensor] | None, past: int
    ) -> Tensor:
        batch, length, width = x.shape
        q, k, v = self.qkv(rmsnorm(x)).view(batch, length, 3, self.load.heads, -1).unbind(2)
        if self.load.arch == "rope":
            cos, sin = cos.to(q.dtype), sin.to(q.dtype)
            q, k = (t * cos + t.roll(t.shape[-1] // 2, -1) * sin for t in (q, k))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        if cache:
            cache[0][:, :, past : past + length], cache[1][:, :, past : past + length] = k, v
            k, v = (t[:, :, : past + length] for t in cache)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=length > 1)
        x = x + self.drop(self.out(mixed.transpose(1, 2).reshape(batch, length, width)))
        hidden = self.up(rmsnorm(x)).relu_()
        return x + self.drop(self.down(hidden * hidden if self.load.arch == "rope" else hidden))


class GPT(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, load: Workload) -> None:
        super().__init__()
        self.load = load
        self.tokens = nn.Embedding(load.vocabulary, load.width)
        self.positions = (
            nn.Parameter(torch.randn(load.context, load.width)) if load.arch == "classic" else None
        )
        self.blocks = nn.ModuleList(Block(load) for _ in range(load.layers))
        self.head = nn.Linear(load.width, load.vocabulary, bias=False)
        self.drop = nn.Dropout(load.dropout) if load.dropout else nn.Identity()
        half = load.width // load.heads // 2
        angles = torch.arange(load.context)[:, None, None] * 10_000 ** (-torch.arange(half) / half)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1))
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1))

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, cache: Cache | None = None, past: int = 0
    ) -> Tensor:
        """The loss or, without targets, the last position's logits."""
        places = slice(past, past + tokens.shape[1])
        x = self.tokens(tokens)
        x = self.drop(x if self.positions is None else rmsnorm(x + self.positions[places]))
        for layer, block in enumerate(self.blocks):
            x = block(x, self.cos[places], self.sin[places], cache[layer] if cache else None, past)
        x = x[:, -1] if targets is None else x
        logits: Tensor = self.head(rmsnorm(x) if self.positions is None else x)
        return (
            logits if targets is None else functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        )

    def log_probs(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Of each row of targets, summed. For `rope` only."""
        x, length = self.tokens(tokens), tokens.shape[1]
        for block in self.blocks:
            x = block(x, self.cos[:length], self.sin[:length], None, 0)
        return self.head(rmsnorm(x)).float().log_softmax(-1).gather(-1, targets[..., None]).sum((1, 2))
