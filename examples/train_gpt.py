"""Trains a small GPT to predict the next byte of Python's own documentation.

python examples/train_gpt.py                        # on the GPU if there is one
python examples/train_gpt.py --attention pytorch    # the same run, for comparison
"""

import argparse
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import cattn

VOCABULARY = 256

# q, k, v and the result are [batch, length, heads, dim].
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def cattn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return cattn.attention(q, k, v, causal=True)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


ATTENTIONS: dict[str, Attention] = {"cattn": cattn_attention, "pytorch": pytorch_attention}


class Block(nn.Module):
    def __init__(self, attention: Attention, heads: int, width: int) -> None:
        super().__init__()
        self.attention, self.heads = attention, heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        # Three strided views of one tensor, which cattn reads in place.
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        x = x.add(self.projection(self.attention(q, k, v).flatten(2)))
        return x.add(self.mlp(x))


class GPT(nn.Module):
    def __init__(
        self, attention: Attention, length: int, layers: int, heads: int, dim: int
    ) -> None:
        super().__init__()
        width = heads * dim
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(attention, heads, width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        """From [batch, length] bytes to [batch, length, VOCABULARY] logits."""
        logits: Tensor = self.head(self.blocks(self.tokens(tokens) + self.positions))
        return logits


def batches(batch: int, length: int, device: str) -> Iterator[Tensor]:
    """[batch, length + 1] bytes from random places in the text, the same in every run."""
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    passages = text.unfold(0, length + 1, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        starts = torch.randint(len(passages), (batch,), generator=generator)
        yield passages[starts].to(device, torch.int64)


def step(model: GPT, optimizer: torch.optim.Optimizer, tokens: Tensor) -> Tensor:
    """Learns from one batch, and returns its loss."""
    optimizer.zero_grad()
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        loss = cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    return loss.detach()


def train(
    attention: Attention, device: str, steps: int, batch: int, length: int
) -> Iterator[float]:
    """Gives the loss of each step."""
    torch.manual_seed(0)
    model = GPT(attention, length, layers=2, heads=2, dim=64).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = batches(batch, length, device)
    for _ in range(steps):
        yield step(model, optimizer, next(data)).item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(formatter_class=argparse.RawTextHelpFormatter)
    parser.description = __doc__
    parser.add_argument("--attention", choices=list(ATTENTIONS), default="cattn")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")

    attention = ATTENTIONS[options.attention]
    losses = train(attention, options.device, options.steps, options.batch, options.length)
    for number, loss in enumerate(losses, 1):
        if number in (1, options.steps) or number % 10 == 0:
            print(f"step {number:4}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
