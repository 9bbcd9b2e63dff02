"""Writes a Qwen3 mixture of 1.1 billion random weights, for speed.py.

It has 10 blocks of 64 experts, and uses 4 for each token.

python benchmarks/mixture.py FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers as hf

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from models import byte_tokenizer

SHAPE = {
    "hidden_size": 1024,
    "num_hidden_layers": 10,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
SHAPE |= {
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 512,
    "vocab_size": 32000,
}

torch.manual_seed(0)
hf.AutoModelForCausalLM.from_config(
    hf.Qwen3MoeConfig(**SHAPE), dtype=torch.bfloat16
).save_pretrained(sys.argv[1])
byte_tokenizer().save_pretrained(sys.argv[1])
