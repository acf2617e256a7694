"""The model and the cases of each device."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The layers of Llama 3.2 1B under a smaller vocabulary, whose logits fit beside 32k tokens.
GPU_MODEL = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Case:
    work: str  # training, prefill or decode
    padded: bool
    batch: int
    tokens: int  # of the longest row; in decoding, those in the cache
    rounds: int
    target: float = 1  # times the speed of sdpa
    steps: int = 1
    checkpointed: bool = False  # the activations of 32k tokens would fill an H100

    @property
    def name(self) -> str:
        return f"{self.work}/{'padded' if self.padded else 'even'}"

    def lengths(self) -> torch.Tensor:
        """In a padded batch they are spread evenly from a quarter of the longest."""
        shortest = self.tokens // 4 if self.padded else self.tokens
        return torch.linspace(shortest, self.tokens, self.batch).round().long()


CASES = {
    "cuda": [
        Case("training", False, 4, 8192, rounds=5, checkpointed=True),
        Case("training", True, 4, 8192, rounds=5, target=1.3, checkpointed=True),
        *(Case("prefill", padded, 4, 8192, rounds=5) for padded in (False, True)),
        *(Case("decode", padded, 8, 8192, rounds=11, steps=16) for padded in (False, True)),
    ],
    "cpu": [
        *(Case("training", padded, 2, 256, rounds=9) for padded in (False, True)),
        *(Case("prefill", padded, 2, 512, rounds=3) for padded in (False, True)),
        *(Case("decode", padded, 4, 1024, rounds=5, steps=2) for padded in (False, True)),
    ],
}


def load_model(device: str) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    if device == "cpu":
        return auto.from_pretrained(CPU_MODEL, dtype=torch.float32)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **GPU_MODEL)
    with torch.device(device):
        return auto.from_config(config, dtype=torch.bfloat16)
