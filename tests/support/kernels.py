"""Models with the fused layers beside plain PEFT's, and counts of how their kernels ran."""

import copy
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import torch.nn.functional as F
import transformers as hf
from models import VOCABULARY

from safetune.cluster.device import CPU
from safetune.cluster.ranks import Ranks
from safetune.model import forwards
from safetune.model.kernels import compiler
from safetune.model.kernels.start_up import compile_and_prove
from safetune.model.loss.head import Supervision, loss_at_head
from safetune.model.loss.transforms import probe_head
from support import plain


@dataclass
class Calls:
    """The calls of each kernel, by how they ran, and the graphs that torch has compiled."""

    compiled: Counter = field(default_factory=Counter)
    eager: Counter = field(default_factory=Counter)  # of more than one row
    graphs: int = 0


@contextmanager
def counting():
    calls = Calls()
    run_compiled = compiler._run_compiled
    statistics = torch._dynamo.utils.counters["stats"]

    def counted(function, rows, fixed):
        result = run_compiled(function, rows, fixed)
        if result is not None:
            calls.compiled[function.__name__] += 1
        elif len(rows[0]) > 1:
            calls.eager[function.__name__] += 1
        return result

    before = statistics["unique_graphs"]
    with patch.object(compiler, "_run_compiled", counted):
        yield calls
    calls.graphs = statistics["unique_graphs"] - before


def with_backend(backend):
    """Have Dynamo trace and guard as always, but give its graphs to `backend` and not Inductor."""
    torch_compile = torch.compile

    def compile_with_backend(function=None, options=None, **settings):
        return torch_compile(function, **settings | {"backend": backend})

    return patch.object(torch, "compile", compile_with_backend)


class Pair:
    """One model with LoRA twice: as plain PEFT in fp32, and with our layers and loss."""

    def __init__(self, config, change=lambda model: None, dtype=torch.float32, device=CPU):
        self.device = device
        torch.manual_seed(0)
        base = hf.AutoModelForCausalLM.from_config(config)
        for name, parameter in base.named_parameters():
            if "norm" in name:
                parameter.data += 0.1 * torch.randn_like(parameter)
        self.plain = plain.adapted(base, init_lora_weights=False, lora_alpha=4).to(device)
        self.ours = copy.deepcopy(self.plain).to(dtype)
        change(self.plain.get_base_model())
        inner = self.ours.get_base_model()
        change(inner)
        forwards.use_fused_norms(inner)
        forwards.use_lean_rotary(inner)
        forwards.use_fused_gates(inner)
        forwards.wrap_head(inner)
        self.transform = probe_head(inner, {"input_ids": torch.tensor([[3, 4]]).to(device)})

    def compile(self):
        with compiler.recording() as calls:
            self.error(1, 8)
        return compile_and_prove(calls, Ranks(0, 1, self.device))

    def error(self, rows, tokens):
        """Return the largest relative error in the tokens' losses and in any gradient."""
        generator = torch.Generator().manual_seed(0)
        ids, targets = torch.randint(VOCABULARY, (2, rows, tokens), generator=generator).to(
            self.device
        )
        positions = torch.arange(rows)[:, None] + torch.arange(tokens)  # each row has its own
        inputs = {"input_ids": ids, "position_ids": positions.to(self.device)}
        weights = torch.rand(rows * tokens, generator=generator).to(self.device)

        def with_gradients(model, losses):
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            gradients = torch.autograd.grad(losses, trained, weights)
            return losses, torch.cat([gradient.flatten() for gradient in gradients])

        torch.manual_seed(1)
        supervision = Supervision(torch.arange(rows * tokens).to(self.device), targets.flatten())
        losses = loss_at_head(self.ours.train(), self.transform, inputs, supervision, summed=False)
        found = with_gradients(self.ours, losses)
        # Plain PEFT runs second, so that a patch that was left behind would show.
        torch.manual_seed(1)
        logits = self.plain.train()(**inputs).logits.flatten(0, 1)
        losses = F.cross_entropy(logits, targets.flatten(), reduction="none")
        expected = with_gradients(self.plain, losses)
        errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
        return torch.stack(errors).max().item()
