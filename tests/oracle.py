"""The same model in PyTorch, written the obvious way, with autograd for its gradients."""

import pytest

from distgpt.model.parameters import named_matrices

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # Its threads would spin against the workers.


def rmsnorm(x):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-5)


class Twin:
    """Reads one sequence at a time, in float64."""

    def __init__(self, shape, flat_weights):
        self.shape = shape
        self.weights = {
            name: torch.tensor(list(m.data[: m.rows * m.cols]), dtype=torch.float64)
            .view(m.rows, m.cols)
            .requires_grad_()
            for name, m in named_matrices(flat_weights, shape).items()
        }

    def logits(self, tokens, maps=None):
        shape, w, length = self.shape, self.weights, len(tokens)
        x = w["tokens"][list(tokens)]
        if shape.architecture.learned_positions:
            x = rmsnorm(x + w["positions"][:length])
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        for layer in range(shape.layers):
            q, k, v = (
                (rmsnorm(x) @ w[f"blocks.{layer}.qkv"]).view(length, 3, shape.heads, -1).permute(1, 2, 0, 3)
            )
            if shape.architecture.rope:
                q, k = self.rotated(q), self.rotated(k)
            p = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1)
            if maps is not None:
                maps.append(p.tolist())
            x = x + (p @ v).transpose(0, 1).flatten(1) @ w[f"blocks.{layer}.attention_out"]
            hidden = (rmsnorm(x) @ w[f"blocks.{layer}.mlp_in"]).relu()
            x = (
                x
                + (hidden.square() if shape.architecture.squared_relu else hidden)
                @ w[f"blocks.{layer}.mlp_out"]
            )
        return (rmsnorm(x) if shape.architecture.final_norm else x) @ w["head"]

    @staticmethod
    def rotated(x):
        length, half = x.shape[1], x.shape[2] // 2
        angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(half, dtype=torch.float64) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def attention(self, tokens):
        """[layer][head][query][key]"""
        maps = []
        self.logits(tokens, maps)
        return maps

    def loss(self, sequences):
        """Summed over (tokens, targets) pairs."""
        cross_entropy = torch.nn.functional.cross_entropy
        return sum(cross_entropy(self.logits(x), torch.tensor(y), reduction="sum") for x, y in sequences)

    def flat(self, gradients=False):
        return torch.cat(
            [(w.grad if gradients else w.detach()).flatten() for w in self.weights.values()]
        ).tolist()
