"""One layer of routed experts in each format, beside transformers' loop with PEFT's adapters."""

import copy
import math
from collections import OrderedDict
from dataclasses import dataclass

import peft
import torch
import transformers as hf
from torch import nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from safetune.model.adapters.methods import use_lean_forwards
from safetune.model.experts.forward import RoutedExperts, routed_experts, use_grouped_experts
from safetune.model.weights.formats.fp8 import Fp8Layout
from safetune.model.weights.formats.mxfp4 import Mxfp4Layout
from safetune.model.weights.four_bit import FourBitLayout, quantize_into
from safetune.model.weights.stored import in_memory
from safetune.recipe.schema import MemorySection

FORMATS = "dense", "nf4", "mxfp4", "fp8"
ROUTINGS = "even", "uneven", "collapsed"
WIDTH = 128
TOP_K = 2
CPU = torch.device("cpu")


@dataclass
class Layer:
    ours: nn.Module
    plain: nn.Module  # on the CPU in fp32, with the dequantized weights
    routed: RoutedExperts


def quantized_stack(held_as, shape, dtype=torch.float32):
    """Return a layout for a stack of this shape, and random bytes in it."""
    experts, rows, columns = shape
    if held_as == "nf4":
        layout = FourBitLayout(shape, "nf4", True, dtype=dtype)
        data = torch.empty(layout.nbytes, dtype=torch.uint8)
        quantize_into(data, layout, in_memory(0.05 * torch.randn(shape)), CPU)
        return layout, data
    if held_as == "mxfp4":
        layout = Mxfp4Layout((experts, columns, rows // 32), dtype=dtype)
        scales = torch.randint(119, 123, layout.scales_shape, dtype=torch.uint8)
        values = torch.randint(256, (math.prod(shape) // 2,), dtype=torch.uint8)
        return layout, torch.cat([scales.view(-1), values])
    layout = Fp8Layout(shape, (experts, rows // 64, columns // 64), dtype=dtype)
    scales = 0.02 + 0.05 * torch.rand(math.prod(layout.scales_shape))
    values = torch.randn(math.prod(shape)).to(torch.float8_e4m3fn)
    return layout, torch.cat([scales.view(torch.uint8), values.view(torch.uint8)])


def _dense_experts(held_as, expert_count):
    if held_as == "mxfp4":
        sizes = {"intermediate_size": WIDTH, "num_local_experts": expert_count}
        experts = GptOssExperts(hf.GptOssConfig(hidden_size=WIDTH, **sizes))
    else:
        sizes = {"moe_intermediate_size": WIDTH, "num_experts": expert_count}
        experts = Qwen3MoeExperts(hf.Qwen3MoeConfig(hidden_size=WIDTH, **sizes))
    experts.config._experts_implementation = "eager"
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.05)
    return experts


def expert_layer(held_as, expert_count, *, learns=None, dtype=torch.float32, device=CPU, **memory):
    """Return a layer in one of `FORMATS`. What `learns` is "adapters", "experts" or nothing."""
    torch.manual_seed(0)
    experts = _dense_experts(held_as, expert_count).requires_grad_(learns == "experts")
    quantized = {}
    if held_as != "dense":
        for name in "gate_up_proj", "down_proj":
            weight = getattr(experts, name)
            layout, data = quantized_stack(held_as, tuple(weight.shape), dtype)
            weight.data = layout.dequantize(data).float().contiguous()
            quantized[name] = layout, data

    plain = nn.Sequential(OrderedDict(experts=experts))
    if learns == "adapters":
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            r=2, lora_alpha=3, target_modules=[], target_parameters=names, init_lora_weights=False
        )
        peft.inject_adapter_in_model(config, plain)

    ours = copy.deepcopy(plain).to(device, dtype)
    use_grouped_experts(ours, MemorySection(**memory), skip=True)
    use_lean_forwards(ours)
    [routed] = routed_experts(ours)
    for stack in routed.up, routed.down:
        if stack.name in quantized:
            stack.quant_layout, data = quantized[stack.name]
            setattr(routed.module, stack.name, nn.Parameter(data.to(device), requires_grad=False))
    return Layer(ours.experts, plain.experts, routed)


def routed_tokens(routing, tokens, expert_count):
    """Return hidden states, and a router's choice and weights, for one of `ROUTINGS`."""
    generator = torch.manual_seed(1)
    ranks = 1 + torch.randperm(expert_count, generator=generator).float()
    popularity = {"even": ranks**0, "uneven": ranks**-1, "collapsed": ranks**-8}[routing]
    chosen = popularity.expand(tokens, -1).multinomial(TOP_K, generator=generator)
    x = torch.randn(tokens, WIDTH, generator=generator)
    return x, chosen, torch.rand(tokens, TOP_K, generator=generator)


def output_and_gradients(experts, x, chosen, weights):
    """Return the layer's output, and the gradients of its inputs and of all that learns."""
    leaves = [x.detach().requires_grad_(), weights.detach().requires_grad_()]
    output = experts(leaves[0], chosen, leaves[1])
    trained = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    return output, *torch.autograd.grad(output, leaves + trained, x.flip(0))
