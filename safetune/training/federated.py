"""Federated rounds, simulated: clients train one after another on one model, so none leaves anything behind."""

import math

import numpy as np
import torch
import torch.distributed as dist
from peft.tuners.lora import ParamWrapper

from safetune.data.corpus import Corpus
from safetune.data.sample import Example, Sample
from safetune.errors import UserError
from safetune.model.adapters.experts import by_expert
from safetune.model.adapters.lora import factors
from safetune.recipe.schema import FederatedSection
from safetune.training.epochs import Epochs
from safetune.training.schedule import learning_rates
from safetune.training.tuner import Tuner


def split_rows(
    settings: FederatedSection, count: int, groups: np.ndarray | None, seed: int
) -> list[np.ndarray]:
    """Each client's rows. `groups` numbers the values of the column that the split goes by."""
    random, clients = np.random.RandomState([seed, 1]), settings.clients
    if groups is None:
        owners = random.permutation(count) % clients
    elif settings.split == "column":
        owners = groups % clients
    else:
        owners = np.empty(count, np.int64)
        for rows in _rows_by(groups, groups.max() + 1):
            owners[rows] = random.choice(
                clients, len(rows), p=random.dirichlet([settings.concentration] * clients)
            )
    shares = _rows_by(owners, clients)
    filled = sum(len(rows) > 0 for rows in shares)
    # A skewed split may leave a few clients empty; they are never drawn.
    if filled < (settings.per_round or clients if settings.split == "dirichlet" else clients):
        raise UserError(
            f"federated.split: {settings.split} fills only {filled} of {clients} clients. Use fewer."
        )
    return shares


def _rows_by(keys: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(
        np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys, minlength=count))[:-1]
    )


class Rounds(Epochs):
    def __init__(self, tuner: Tuner, rows: Corpus) -> None:
        super().__init__(tuner, rows)
        assert tuner.recipe.federated
        self.settings, self.seed, self.state = (
            tuner.recipe.federated,
            tuner.recipe.train.seed,
            tuner.sharded.state,
        )
        self.shares = split_rows(self.settings, len(rows), rows.groups, self.seed)
        self.per_round = self.settings.per_round or self.settings.clients
        self.period = self.per_round * self.settings.local_steps
        self.rates = learning_rates(tuner.recipe, self.settings.rounds * self.settings.local_steps)
        # Each layer's tensors wait in the host memory of one rank: the round's start, then each client's.
        layers = list(dict.fromkeys(map(_layer, self.state.shapes)))
        self.owner = {
            name: layers.index(_layer(name)) % tuner.ranks.size for name in self.state.shapes
        }
        mine = {
            name: shape
            for name, shape in self.state.shapes.items()
            if self.owner[name] == tuner.ranks.rank
        }
        self.kept = {name: torch.zeros(self.per_round + 1, *shape) for name, shape in mine.items()}
        tuner.meter.host_sources.append(self.kept.values)
        wrappers = (layer for layer in tuner.model.modules() if isinstance(layer, ParamWrapper))
        self.experts = {factors(layer)[0]: layer.num_experts for layer in wrappers}

    def clients_of(self, round_: int) -> list[int]:
        filled = [client for client, rows in enumerate(self.shares) if len(rows)]
        return sorted(
            np.random.RandomState([self.seed, 2, round_])
            .choice(filled, self.per_round, False)
            .tolist()
        )

    def _place(self, step: int) -> tuple[int, int, int]:
        """The round, the client's slot in it and the local step, each from 0."""
        round_, rest = divmod(step - 1, self.period)
        return round_, *divmod(rest, self.settings.local_steps)

    def begin(self, step: int) -> tuple[list[Example | Sample], float]:
        round_, slot, local = self._place(step)
        if local == 0:
            self._keep(0) if slot == 0 else self._restore()
            self.state.reset_optimizer()
        client = self.clients_of(round_)[slot]
        rows = self.shares[client]
        if self.tuner.recipe.data.shuffle:
            rows = np.random.RandomState([self.seed, 3, round_, client]).permutation(rows)
        size = min(self.tuner.recipe.train.global_batch, len(rows))
        place = round_ * self.settings.local_steps + local
        batch = rows.take(range(place * size, (place + 1) * size), mode="wrap")
        return [self.rows[int(row)] for row in batch], self.rates(place)

    def end(self, step: int) -> dict[str, float]:
        round_, slot, local = self._place(step)
        fields: dict[str, float] = {"round": round_ + 1, "client": self.clients_of(round_)[slot]}
        if local + 1 == self.settings.local_steps:
            self._keep(slot + 1)
        if self.is_global(step):
            sizes = torch.tensor([len(self.shares[client]) for client in self.clients_of(round_)])
            squares = np.sum(self.tuner.ranks.gather(self._aggregate(sizes / sizes.sum())), axis=0)
            fields |= (
                {"aggregation_error": math.sqrt(squares[0] / squares[1])} if squares[1] > 0 else {}
            )
            self._restore()
        return fields

    def is_global(self, step: int) -> bool:
        return step % self.period == 0

    def _keep(self, slot: int) -> None:
        for name in self.owner:
            whole = self.state.read(name)
            if name in self.kept:
                self.kept[name][slot] = whole

    def _restore(self) -> None:
        for name, shape in self.state.shapes.items():
            device = self.tuner.ranks.device
            whole = (
                self.kept[name][0].to(device)
                if name in self.kept
                else torch.empty(shape, device=device)
            )
            dist.broadcast(whole, self.owner[name])
            self.state.write(name, whole)
        self.state.finish_writes()
        self.tuner.sharded.gather_resident()

    def _aggregate(self, weights: torch.Tensor) -> list[float]:
        """Replace slot 0. Returns the squares of the error, and of the true mean update, over LoRA's layers."""
        start = {}
        for name, kept in self.kept.items():
            start[name] = kept[0].clone() if "lora_" in name else None
            kept[0] = torch.tensordot(weights, kept[1:], dims=1)
        error = size = 0.0
        for name in [
            name for name in self.kept if name.endswith(("lora_A.weight", "lora_embedding_A"))
        ]:
            other = "_B".join(name.rsplit("_A", 1))
            count = self.experts.get(self.state.parameters[name], 1)
            every_a, every_b = by_expert(self.kept[name], self.kept[other], count)
            before = by_expert(start[name], start[other], count)
            for a, b, first_a, first_b in zip(
                every_a.unbind(1), every_b.unbind(1), *before, strict=True
            ):
                # The mean of the clients' products B·A, as one product of stacked factors.
                left, right = (
                    torch.cat(list(b[1:] * weights[:, None, None]), dim=1),
                    a[1:].flatten(0, 1),
                )
                if self.settings.aggregate == "svd":
                    b[0], a[0] = best_of_rank(left, right, a.shape[1])
                error += _squared_distance(left, right, b[0], a[0])
                size += _squared_distance(left, right, first_b, first_a)
        return [error, size]


def _layer(name: str) -> str:
    return name.partition(".lora_")[0]


def best_of_rank(
    left: torch.Tensor, right: torch.Tensor, rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Factors of the best approximation of this rank to left·right, which is never formed."""
    (q_left, r_left), (q_right, r_right) = torch.linalg.qr(left), torch.linalg.qr(right.T)
    u, s, vh = torch.linalg.svd(r_left @ r_right.T, full_matrices=False)
    # A gets rows of about the length that it starts with, so that the next round learns at the same pace.
    length = right.norm(dim=1).mean().clamp_min(1e-12)
    b, a = q_left @ (u[:, :rank] * s[:rank]) / length, vh[:rank] @ q_right.T * length
    missing = rank - len(a)  # a layer narrower than the rank
    return torch.nn.functional.pad(b, (0, missing)), torch.nn.functional.pad(a, (0, 0, 0, missing))


def _squared_distance(
    left: torch.Tensor, right: torch.Tensor, b: torch.Tensor, a: torch.Tensor
) -> float:
    """Of left·right from b·a, by their small Gram matrices."""
    left, right = torch.cat([left, -b], dim=1).double(), torch.cat([right, a]).double()
    return max(float(((left.T @ left) * (right @ right.T)).sum()), 0.0)
