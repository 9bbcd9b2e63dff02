"""The model as an objective sees it: examples go in, and losses or scores come out.

Collating, padding, attention's metadata and the sharing of rows between ranks all happen here.
Logits are computed in chunks, unless the start-up checks have ruled that out.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safetune.cluster.device import seeded, to_device
from safetune.compat.transformers import packs_not_looked_for
from safetune.data.sample import IGNORE, Example, pack_examples
from safetune.errors import UserError
from safetune.modalities.scores import Scores
from safetune.modalities.text import Inputs, Modality, padded
from safetune.model.attention.context_parallel import ContextParallelGroup
from safetune.model.attention.interface import has_mask_free_attention
from safetune.model.attention.metadata import AttentionMetadata
from safetune.model.context import ForwardContext
from safetune.model.loss.head import (
    AtHead,
    Supervision,
    TokenLoss,
    cross_entropy,
    cross_entropy_and_entropy,
    loss_at_head,
)
from safetune.model.loss.transforms import Transform, probe_head
from safetune.model.skeleton import head_of
from safetune.objectives.forward_pass import ForwardPass

PROBE_TOKENS = 3


@dataclass(frozen=True)
class _ModelCall:
    """A micro-batch as this rank's model takes it."""

    inputs: Inputs
    context: ForwardContext
    # The places, in the flattened inputs, of the outputs that are wanted and are this rank's.
    positions: Tensor
    # Selects those from all the wanted outputs. It is on the host, so using it waits for nothing.
    is_local: Tensor | slice

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap the model's forward pass on `inputs`."""
        with ExitStack() as stack:
            stack.enter_context(self.context.active())
            # transformers would wait for the device to learn whether the rows are packed. It has to
            # only if they may be, and our attention does not keep them apart.
            if self.context.attention is not None or "position_ids" not in self.inputs:
                stack.enter_context(packs_not_looked_for())
            yield


@dataclass
class Policy:
    """An objective calls one of `summed_loss`, `log_probs` and `scores`, once per micro-batch."""

    model: nn.Module
    modality: Modality
    device: torch.device
    dtype: torch.dtype
    padding_free: bool = False  # whether sequences are laid end to end, and not padded
    context_parallel: ContextParallelGroup | None = None  # the ranks that share each row
    has_routed_experts: bool = False  # their load counts real tokens, so they must be told which
    transform: Transform | None = None  # what the model does after its head, if `probe` knows it
    forward_pass: ForwardPass = field(default_factory=ForwardPass)

    def summed_loss(
        self, examples: Sequence[Example], token_loss: TokenLoss = cross_entropy
    ) -> Tensor:
        """Return the sum of `token_loss` over all supervised tokens, as a differentiable scalar.

        It takes one product with the head fewer than `log_probs` does.
        """
        return self._run(partial(self._summed_loss, token_loss), examples)

    def log_probs(self, examples: Sequence[Example], temperature: float = 1.0) -> Tensor:
        """Return each label's log-probability, as [sequences, tokens] in fp32, with gradients.

        The result is aligned with the unshifted labels, and is 0 where a token is not supervised.
        """
        longest = max(len(example.labels) for example in examples)
        return self._run(partial(self._log_probs, temperature), examples, width=longest)

    def log_probs_and_entropies(
        self, examples: Sequence[Example], temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Like `log_probs`, with the entropy of the distribution that predicts each label.

        It gathers the whole head, even one that `log_probs` takes a piece at a time.
        """

        def compute(part: Sequence[Example]) -> Tensor:
            values, is_local = self._token_losses(
                part, cross_entropy_and_entropy, summed=False, temperature=temperature, columns=2
            )
            return self._at_labels(values, part, is_local).flatten(1)

        longest = max(len(example.labels) for example in examples)
        both = self._run(compute, examples, width=2 * longest).unflatten(1, (longest, 2))
        return -both[..., 0], both[..., 1]

    def at_head(
        self,
        examples: Sequence[Example],
        compute: AtHead,
        tables: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Return what `compute` makes of the head's input. Ranks that share rows add theirs up.

        `tables` are on the host, each with a row for every supervised token, in order. `compute`
        finds them among its `extras`.
        """

        def run(part: Sequence[Example]) -> Tensor:
            result, _ = self._token_losses(
                part, cross_entropy, summed=True, at_head=compute, tables=tables
            )
            return result

        return self._run(run, examples)

    def scores(self, examples: Sequence[Example]) -> Tensor:
        """Return the head's outputs, as [sequences, outputs] in fp32, with gradients.

        A reward model has one output, and a classifier has a logit for each class.
        """
        if not isinstance(self.modality, Scores):
            raise UserError(
                "This model has no head that gives scores. "
                "Set objective.kind to reward or classify."
            )
        return self._run(partial(self._scores, self.modality), examples)

    def values(self, numbers: Sequence[float]) -> Tensor:
        """Return the numbers as an fp32 tensor on the device, without waiting for the device."""
        return to_device(torch.tensor(numbers, dtype=torch.float32), self.device)

    def on_device(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the device, without waiting. Floats take the model's dtype."""
        if tensor.is_floating_point():
            tensor = tensor.to(self.dtype)
        return to_device(tensor, self.device)

    def moved(self, inputs: Inputs) -> Inputs:
        """Return a model's inputs with all their tensors on the device."""
        moved = dict(inputs)
        for name, value in inputs.items():
            if torch.is_tensor(value):
                moved[name] = self.on_device(value)
        return moved

    def probe(self) -> None:
        """Learn what the model does to its logits after its head, as the chunked loss needs to."""
        inputs = self.modality.collate([self.modality.blank(PROBE_TOKENS)])
        self.transform = probe_head(self.model, self._model_inputs(inputs))

    def for_pass(self, forward_pass: ForwardPass) -> "Policy":
        """Return the policy to hand to an objective for this one pass."""
        return replace(self, forward_pass=forward_pass)

    def _run(
        self,
        compute: Callable[[Sequence[Example]], Tensor],
        examples: Sequence[Example],
        width: int | None = None,
    ) -> Tensor:
        """Return `compute` for all examples, although this pass may run only one side of them."""
        self.forward_pass.model_calls += 1
        sides = self.forward_pass.sides
        if sides is None:
            return self._sum_over_group(compute(examples))
        if len(examples) < sides.count:
            raise UserError("An objective gives the model every sequence of its samples.")
        side = self.forward_pass.side
        with seeded(self.device, sides.seed + side):
            result = self._sum_over_group(compute(examples[side :: sides.count]))
        return sides.combine(side, result, len(examples), width)

    def _sum_over_group(self, part: Tensor) -> Tensor:
        if self.context_parallel is None:
            return part
        return self.context_parallel.sum(part)

    def _summed_loss(self, token_loss: TokenLoss, examples: Sequence[Example]) -> Tensor:
        loss, _ = self._token_losses(examples, token_loss, summed=True)
        return loss

    def _log_probs(self, temperature: float, examples: Sequence[Example]) -> Tensor:
        losses, is_local = self._token_losses(
            examples, cross_entropy, summed=False, temperature=temperature
        )
        return self._at_labels(-losses, examples, is_local)

    def _at_labels(
        self, values: Tensor, examples: Sequence[Example], is_local: Tensor | slice
    ) -> Tensor:
        """Spread the supervised tokens' values [n, ...] out as [sequences, tokens, ...]."""
        labels = self._labels(examples)
        places = self.on_device(_supervised_places(labels)[is_local])
        zeros = values.new_zeros(labels.numel(), *values.shape[1:])
        return zeros.index_copy(0, places, values).unflatten(0, labels.shape)

    def _token_losses(
        self,
        examples: Sequence[Example],
        token_loss: TokenLoss,
        *,
        summed: bool,
        temperature: float = 1.0,
        columns: int | None = None,
        at_head: AtHead | None = None,
        tables: Mapping[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | slice]:
        """Return the losses of this rank's supervised tokens, and which of all those are."""
        if not self.modality.generates:
            raise UserError(
                "A reward model or classifier predicts no tokens. "
                "Its objectives call policy.scores."
            )
        if self._lays_end_to_end(examples):
            examples = [pack_examples(examples)]
        labels = self._labels(examples)
        places = _supervised_places(labels)
        call = self._prepare_call(examples, places - self.modality.row_encoder.label_shift)

        local_places = places[call.is_local]
        extras = {}
        for name in examples[0].extras:
            values = padded([example.extras[name] for example in examples], 0).view(-1)
            extras[name] = to_device(values[local_places], self.device)
        for name, table in (tables or {}).items():
            extras[name] = to_device(table[call.is_local], self.device)
        targets = self.on_device(labels.view(-1)[local_places])
        supervision = Supervision(
            call.positions, targets, extras, token_loss, temperature, columns, at_head
        )
        with call.running():
            losses = loss_at_head(
                self.model, self.transform, call.inputs, supervision, summed=summed
            )
        return losses, call.is_local

    def _scores(self, modality: Scores, examples: Sequence[Example]) -> Tensor:
        lengths = [len(example.input_ids) for example in examples]
        if self._lays_end_to_end(examples):
            starts = np.cumsum([0, *lengths[:-1]])
            sequences: Sequence[Example] = [pack_examples(examples)]
        else:
            starts = max(lengths) * np.arange(len(examples))
            sequences = examples
        scored_tokens = [modality.scored_token(example) for example in examples]
        call = self._prepare_call(sequences, torch.from_numpy(starts + scored_tokens))
        if not modality.causal:
            with call.running():
                return self.model(**call.inputs).logits.float()

        # A decoder's head scores every token. The model would pick one for each whole sequence,
        # which may hold several rows here, so the head's own output is read.
        head_outputs = []

        def keep_output(head: nn.Module, args: tuple, output: Tensor) -> None:
            head_outputs.append(output)

        with call.running(), head_of(self.model).register_forward_hook(keep_output):
            self.model(**call.inputs)
        local_scores = head_outputs[0].flatten(0, 1)[call.positions].float()
        rows = self.on_device(torch.arange(len(examples))[call.is_local])
        scores = local_scores.new_zeros(len(examples), local_scores.shape[1])
        return scores.index_copy(0, rows, local_scores)

    def _lays_end_to_end(self, examples: Sequence[Example]) -> bool:
        return self.context_parallel is not None or (self.padding_free and len(examples) > 1)

    def _prepare_call(self, examples: Sequence[Example], positions: Tensor) -> _ModelCall:
        """Collate a micro-batch, keep this rank's tokens of it, and make its forward context.

        `positions` are the wanted outputs, in the flattened inputs of the whole micro-batch.
        """
        inputs = self.modality.collate(examples)
        group = self.context_parallel
        if group:
            inputs = _padded_to(inputs, group.chunk_count)  # each chunk needs a token
        attention = None
        if has_mask_free_attention(self.model):
            attention = AttentionMetadata.from_inputs(inputs, self.device, group)
        real_tokens = None
        if self.has_routed_experts:
            lengths = torch.tensor([len(example.input_ids) for example in examples])
            real_tokens = torch.arange(inputs["input_ids"].shape[1]) < lengths[:, None]

        is_local: Tensor | slice = slice(None)
        if group:
            length = inputs["input_ids"].shape[1]
            local_tokens = torch.from_numpy(np.concatenate(group.local_chunks(length)))
            inputs = {name: value[:, local_tokens] for name, value in inputs.items()}
            positions = _places_among(local_tokens, length)[positions]
            is_local = positions >= 0
            if real_tokens is not None:
                real_tokens = real_tokens[:, local_tokens]

        if real_tokens is not None:
            real_tokens = self.on_device(real_tokens)
        context = ForwardContext(
            attention=attention,
            real_tokens=real_tokens,
            counts_routes=self.forward_pass.counts_routes,
            balancing_scale=self.forward_pass.balancing_scale,
        )
        local_positions = self.on_device(positions[is_local])
        return _ModelCall(self._model_inputs(inputs), context, local_positions, is_local)

    def _model_inputs(self, inputs: Inputs) -> Inputs:
        if self.modality.causal:
            return {"use_cache": False, **self.moved(inputs)}
        return self.moved(inputs)

    def _labels(self, examples: Sequence[Example]) -> Tensor:
        """Return [sequences, tokens] on the host, without the labels that nothing predicts."""
        labels = padded([example.labels for example in examples], IGNORE)
        labels[:, : self.modality.row_encoder.label_shift] = IGNORE
        return labels


def _supervised_places(labels: Tensor) -> Tensor:
    return (labels.view(-1) != IGNORE).nonzero()[:, 0]


def _padded_to(inputs: Inputs, min_length: int) -> Inputs:
    missing = min_length - inputs["input_ids"].shape[1]
    if missing <= 0:
        return inputs
    return {name: F.pad(value, (0, missing)) for name, value in inputs.items()}


def _places_among(local_tokens: Tensor, length: int) -> Tensor:
    """Return [length]: each token's place among `local_tokens`, or -1 if it is not there."""
    places = torch.full((length,), -1)
    return places.index_copy_(0, local_tokens, torch.arange(len(local_tokens)))
