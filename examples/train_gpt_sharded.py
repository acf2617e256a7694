"""Trains the GPT of train_gpt.py with every sequence split among the ranks, to the same losses.

torchrun --standalone --nproc-per-node 2 examples/train_gpt_sharded.py    # a GPU each, or CPUs
"""

import argparse
import functools
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from train_gpt import GPT, batches

from cattn.distributed import Layout, all_to_all_attention, ring_attention

ATTENTIONS = {"ring": ring_attention, "all-to-all": all_to_all_attention}


def train(name: str, device: str, steps: int, batch: int, length: int) -> Iterator[float]:
    """Gives the loss of each step. All ranks have the same weights, and read the same batches."""
    layout = Layout(length)
    attention = functools.partial(ATTENTIONS[name], layout=layout, causal=True)
    torch.manual_seed(0)
    model = GPT(attention, length, layers=2, heads=2, dim=64).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data, positions = batches(batch, length, device), layout.positions(device)
    for _ in range(steps):
        tokens = next(data)
        inputs, targets = layout.shard(tokens[:, :-1], 1), layout.shard(tokens[:, 1:], 1)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model.head(model.blocks(model.tokens(inputs) + model.positions[positions]))
            loss = cross_entropy(logits.mT, targets, reduction="sum") / (batch * length)

        # Each rank has a term of the loss, and so a term of each gradient.
        optimizer.zero_grad()
        loss.backward()
        for term in (loss.detach(), *(weight.grad for weight in model.parameters())):
            dist.all_reduce(term)
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(formatter_class=argparse.RawTextHelpFormatter)
    parser.description = __doc__
    parser.add_argument("--attention", choices=list(ATTENTIONS), default="ring")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if enough GPUs")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")

    # NCCL needs a GPU for each rank. Gloo also serves ranks that share one.
    has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = options.device or ("cuda" if has_gpu_each else "cpu")
    if has_gpu_each:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" and has_gpu_each else "gloo")
    losses = train(options.attention, device, options.steps, options.batch, options.length)
    for number, loss in enumerate(losses, 1):
        if dist.get_rank() == 0 and (number in (1, options.steps) or number % 10 == 0):
            print(f"step {number:4}: loss {loss:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
