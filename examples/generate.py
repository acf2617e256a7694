"""Continues several prompts at once with GPT-2, by greedy decoding from a paged KV cache.

python examples/generate.py                           # on the GPU if there is one
python examples/generate.py "Once upon a time" "def main():" --tokens 40

Each step packs whatever every sequence has next, a chunk of its prompt or its latest token, into
one batch. transformers gives the weights and the tokenizer.
"""

import argparse
import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor

import cattn

PROMPTS = [
    "The lighthouse keeper opened the door and",
    "Attention is a way for a neural network to look back at everything that it has read, and",
    "Q: What is the capital of France?\nA:",
]


@dataclass
class Sequence:
    tokens: list[int]
    length: int  # at which it is finished
    cached: int = 0  # how many of the tokens are in the cache
    pages: list[int] = field(default_factory=list)


class Cache:
    """The keys and values of every layer, in pages that the sequences take as they grow."""

    def __init__(self, model, pages: int, page_size: int) -> None:
        config = model.config
        shape = (pages, page_size, config.n_head, config.n_embd // config.n_head)
        self.layers = torch.empty(config.n_layer, 2, *shape, dtype=model.dtype, device=model.device)
        self.free, self.page_size = list(range(pages)), page_size

    def grow(self, sequence: Sequence, tokens: int) -> None:
        sequence.cached += tokens
        while len(sequence.pages) * self.page_size < sequence.cached:
            sequence.pages.append(self.free.pop())


def step(model, cache: Cache, batch: list[Sequence], chunk: int) -> Tensor:
    """Reads up to `chunk` more tokens of each sequence, and gives the logits after its last."""
    new = [sequence.tokens[sequence.cached :][:chunk] for sequence in batch]
    positions: list[int] = []
    for sequence, tokens in zip(batch, new, strict=True):
        positions += range(sequence.cached, sequence.cached + len(tokens))
        cache.grow(sequence, len(tokens))

    def on_device(integers) -> Tensor:
        return torch.tensor(list(integers), dtype=torch.int32, device=model.device)

    columns = max(len(sequence.pages) for sequence in batch)
    table = on_device(s.pages + [-1] * (columns - len(s.pages)) for s in batch)
    lengths = on_device(sequence.cached for sequence in batch)  # these count the new tokens
    offsets = on_device(itertools.accumulate(map(len, new), initial=0))

    gpt = model.transformer
    x = gpt.wte(on_device(itertools.chain(*new))) + gpt.wpe(on_device(positions))  # [tokens, width]
    for block, (k_cache, v_cache) in zip(gpt.h, cache.layers, strict=True):
        qkv = block.attn.c_attn(block.ln_1(x))
        q, k, v = qkv.unflatten(1, (3, model.config.n_head, -1)).unbind(1)
        out = cattn.cache_attention(
            q, k_cache, v_cache, lengths, q_offsets=offsets, page_table=table, k=k, v=v
        )
        x = x + block.attn.c_proj(out.flatten(1))
        x = x + block.mlp(block.ln_2(x))
    return model.lm_head(gpt.ln_f(x[offsets[1:] - 1]))


@torch.inference_mode()
def generate(
    model, prompts: list[list[int]], tokens: int, page_size: int = 16, chunk: int = 256
) -> list[list[int]]:
    """Each prompt with up to so many more tokens."""
    sequences = [Sequence(list(prompt), len(prompt) + tokens) for prompt in prompts]
    cache = Cache(model, sum(-(-s.length // page_size) for s in sequences), page_size)
    batch = sequences
    while batch:
        choices = step(model, cache, batch, chunk).argmax(-1).tolist()
        for sequence, token in zip(batch, choices, strict=True):
            if sequence.cached == len(sequence.tokens):  # or else its prompt goes on
                sequence.tokens.append(token)
                if token == model.config.eos_token_id:
                    sequence.length = len(sequence.tokens)
        batch = [sequence for sequence in batch if len(sequence.tokens) < sequence.length]
    return [sequence.tokens for sequence in sequences]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(formatter_class=argparse.RawTextHelpFormatter)
    parser.description = __doc__
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2, or its folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add to each prompt")
    parser.add_argument("--page-size", type=int, default=16)
    options = parser.parse_args(arguments)
    if min(options.tokens, options.page_size, *map(len, options.prompts)) < 1:
        parser.error("--tokens and --page-size must be at least 1, and no prompt empty")

    from transformers import AutoTokenizer, GPT2LMHeadModel  # slow, so after --help

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = GPT2LMHeadModel.from_pretrained(options.model).eval().to(options.device)
    prompts = [tokenizer.encode(prompt) for prompt in options.prompts]
    if max(map(len, prompts)) + options.tokens > model.config.n_positions:
        parser.error(f"a prompt and --tokens exceed the model's {model.config.n_positions} tokens")
    for tokens in generate(model, prompts, options.tokens, options.page_size):
        print(tokenizer.decode(tokens), end="\n\n")


if __name__ == "__main__":
    main()
