"""Stacks the experts that a quantizer saved one by one, where transformers expects a stack.

Quantizers work on linear layers, so they take apart the experts of families such as Qwen3-VL,
whose dense checkpoints hold stacks. transformers has no conversion for those.
"""

import re
from collections.abc import Mapping

from safetune.errors import UserError
from safetune.model.weights.conversion import Conversion, stack_experts
from safetune.model.weights.stored import Stored, transposed_stack

EXPERT_MATRIX = re.compile(
    r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|gate_up_proj|down_proj)\.weight"
)


def stack_loose_experts(tensors: Mapping[str, Stored], names: Conversion) -> dict[str, Stored]:
    """Return the tensors, with the experts' matrices that have no place in the model as stacks."""
    keys_by_module: dict[str, dict[tuple[int, str], str]] = {}
    for key in tensors:
        match = EXPERT_MATRIX.fullmatch(key)
        if match:
            path, number, matrix_name = match.groups()
            keys_by_module.setdefault(path, {})[int(number), matrix_name] = key

    stacked = dict(tensors)
    for path, keys in keys_by_module.items():
        first_keys = [key for (number, _), key in keys.items() if number == 0]
        down_name = names.name_of(f"{path}.down_proj")
        if down_name is None or all(map(names.name_of, first_keys)):
            continue
        matrices = {place: stacked.pop(key) for place, key in keys.items()}
        stacked |= _stacks_of_module(path, matrices, names, down_name)
    return stacked


def _stacks_of_module(
    path: str, matrices: Mapping[tuple[int, str], Stored], names: Conversion, down_name: str
) -> dict[str, Stored]:
    """Return both stacks of the experts at `path` by their keys, as the model holds them."""
    module = names.model.get_submodule(down_name.removesuffix(".down_proj"))
    is_interleaved = not getattr(module, "is_concatenated", True)
    if is_interleaved or getattr(module, "has_bias", False):
        raise UserError(
            f"The checkpoint has the experts of {path} one by one, which cannot be read for "
            f"{names.model.config.model_type}. Set model.path to the original release."
        )

    members_by_stack = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    if (0, "gate_up_proj") in matrices:
        members_by_stack["gate_up_proj"] = ["gate_up_proj"]
    expert_count = len(module.down_proj)
    stacks = {}
    for stack_name, members in members_by_stack.items():
        parts: list[Stored] = []
        for number in range(expert_count):
            for member in members:
                matrix = matrices.get((number, member))
                if matrix is None or (parts and matrix.shape != parts[0].shape):
                    raise UserError(
                        f"The checkpoint's {path}.{number}.{member} is missing or misshapen."
                    )
                parts.append(matrix)
        out_features, in_features = parts[0].shape
        shape = (expert_count, len(members) * out_features, in_features)
        stacks[stack_name] = stack_experts(parts, shape)

    # Llama 4 holds [experts, in, out]. One stack may be square, but never both.
    if any(stack.shape != getattr(module, name).shape for name, stack in stacks.items()):
        stacks = {name: transposed_stack(stack) for name, stack in stacks.items()}
    return {f"{path}.{name}": stack for name, stack in stacks.items()}
