"""Trains a small transformer by MeanFlow, to turn noise into sine waves in one step.

python examples/mean_flow.py                        # on the GPU if there is one
python examples/mean_flow.py --attention pytorch    # the same run, for comparison
"""

import argparse
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cattn

WIDTH, HEADS, PATCH = 128, 2, 4

# q, k, v and the result are [batch, length, heads, dim].
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Only the back end that stores all the scores has forward mode."""
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


ATTENTIONS: dict[str, Attention] = {"cattn": cattn.attention, "pytorch": pytorch_attention}


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        x = x + self.mix(self.attention(q, k, v).flatten(2))
        x = x + self.mlp(x)
        return x


class MeanVelocity(nn.Module):
    """u(z, r, t): the mean velocity from time r to time t of the path that is at z at time t."""

    def __init__(self, attention: Attention, length: int) -> None:
        super().__init__()
        self.embed = nn.Linear(PATCH + 2, WIDTH)
        self.positions = nn.Parameter(torch.randn(length, WIDTH) / 2)
        self.blocks = nn.Sequential(Block(attention), Block(attention), nn.Linear(WIDTH, PATCH))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        times = torch.cat([t, t - r], -1).expand(-1, z.shape[1], -1)
        u: Tensor = self.blocks(self.embed(torch.cat([z, times], -1)) + self.positions)
        return u


def mean_flow_loss(model: MeanVelocity, x: Tensor, noise: Tensor, r: Tensor, t: Tensor) -> Tensor:
    """One pass gives u, which is trained, and its derivative along the path, which is not."""
    z, velocity = (1 - t) * x + t * noise, noise - x
    tangents = velocity, torch.zeros_like(r), torch.ones_like(t)
    u, du_dt = torch.func.jvp(model, (z, r, t), tangents)[:2]
    target = velocity - (t - r) * du_dt
    errors = (u - target.detach()).square().mean((1, 2))
    loss: Tensor = errors.log().mean()  # which weights each sample by its inverse error
    return loss


def draw_batch(batch: int, length: int) -> list[Tensor]:
    """Waves of several heights, noise, and times r <= t, of which half are equal."""
    along = torch.linspace(0, 4 * math.pi, length * PATCH).view(length, PATCH)
    x = (1 + torch.rand(batch, 1, 1)) * along.sin()
    r, t = torch.rand(2, batch, 1, 1).sort(0).values
    return [x, torch.randn_like(x), torch.where(torch.rand_like(r) < 0.5, t, r), t]


def train(
    attention: Attention, device: str, steps: int, batch: int, length: int
) -> Iterator[float]:
    """Gives the loss of each step."""
    torch.manual_seed(0)
    model = MeanVelocity(attention, length).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        loss = mean_flow_loss(model, *(x.to(device) for x in draw_batch(batch, length)))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        yield loss.item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(formatter_class=argparse.RawTextHelpFormatter)
    parser.description = __doc__
    parser.add_argument("--attention", choices=list(ATTENTIONS), default="cattn")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=64)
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
