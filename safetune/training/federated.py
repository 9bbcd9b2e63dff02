"""Simulated federated rounds. Clients train in turn on one model, so memory stays that of one."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from peft.tuners.lora import ParamWrapper

from safetune.data.corpus import Data
from safetune.errors import UserError
from safetune.model.adapters.experts import by_expert
from safetune.model.adapters.lora import factors
from safetune.recipe.schema import FederatedSection
from safetune.training.aggregation import best_of_rank, squared_distance
from safetune.training.epochs import Batch, Epochs
from safetune.training.schedule import learning_rates
from safetune.training.tuner import Tuner

# Each kind of draw has a random stream of its own.
SPLIT_STREAM = 1
CLIENTS_STREAM = 2
SHUFFLE_STREAM = 3
GLOBAL_SLOT = 0  # in `Rounds.stored`. The round's clients follow it


def split_rows(
    settings: FederatedSection, row_count: int, groups: np.ndarray | None, seed: int
) -> list[np.ndarray]:
    """Return the indices of each client's rows.

    `groups` has a number for each row: its value of the column that the split goes by.
    """
    random = np.random.RandomState([seed, SPLIT_STREAM])
    clients = settings.clients
    if groups is None:
        owners = random.permutation(row_count) % clients
    elif settings.split == "column":
        owners = groups % clients
    else:
        owners = np.empty(row_count, np.int64)
        for rows in _indices_by_key(groups, groups.max() + 1):
            proportions = random.dirichlet([settings.concentration] * clients)
            owners[rows] = random.choice(clients, len(rows), p=proportions)
    rows_by_client = _indices_by_key(owners, clients)

    needed = clients
    if settings.split == "dirichlet":  # it may leave some clients empty, which are never drawn
        needed = settings.per_round or clients
    filled = len([rows for rows in rows_by_client if len(rows)])
    if filled < needed:
        raise UserError(
            f"federated.split: {settings.split} fills only {filled} of {clients} clients. "
            "Use fewer."
        )
    return rows_by_client


def _indices_by_key(keys: np.ndarray, key_count: int) -> list[np.ndarray]:
    """Return, for each key from 0, the indices at which it stands."""
    ends = np.cumsum(np.bincount(keys, minlength=key_count))
    return np.split(np.argsort(keys, kind="stable"), ends[:-1])


class RoundPosition(NamedTuple):
    """Where a step stands. All three count from 0."""

    round: int
    turn: int  # which of the round's clients is training
    local_step: int


class Rounds(Epochs):
    """In each round a few clients train from the global weights, which then become their mean."""

    def __init__(self, tuner: Tuner, data: Data) -> None:
        super().__init__(tuner, data)
        self.rows = data.train
        settings = tuner.recipe.federated
        assert settings
        self.settings = settings
        self.seed = tuner.recipe.train.seed
        self.state = tuner.sharded.state
        self.rows_by_client = split_rows(settings, len(self.rows), self.rows.groups, self.seed)
        self.per_round = settings.per_round or settings.clients
        self.period = self.per_round * settings.local_steps
        self.learning_rate = learning_rates(tuner.recipe, settings.rounds * settings.local_steps)

        # A layer's tensors wait in the host memory of one rank, as [1 + clients, *shape].
        layers = list(dict.fromkeys(map(_layer_of, self.state.shapes)))
        self.owner: dict[str, int] = {}
        self.stored: dict[str, torch.Tensor] = {}
        for name, shape in self.state.shapes.items():
            self.owner[name] = layers.index(_layer_of(name)) % tuner.ranks.size
            if self.owner[name] == tuner.ranks.rank:
                self.stored[name] = torch.zeros(1 + self.per_round, *shape)
        tuner.meter.host_sources.append(self.stored.values)

        # The A factor of an adapter on experts holds those of all its experts.
        self.expert_counts = {}
        for layer in tuner.model.modules():
            if isinstance(layer, ParamWrapper):
                self.expert_counts[factors(layer)[0]] = layer.num_experts

    def clients_of(self, round_number: int) -> list[int]:
        """Return the clients that take part in a round, in their order."""
        filled = [client for client, rows in enumerate(self.rows_by_client) if len(rows)]
        random = np.random.RandomState([self.seed, CLIENTS_STREAM, round_number])
        return sorted(random.choice(filled, self.per_round, replace=False).tolist())

    def begin(self, step: int) -> tuple[Batch, float]:
        position = self._position(step)
        if position.local_step == 0:
            if position.turn == 0:
                self._store_weights(GLOBAL_SLOT)
            else:
                self._load_global_weights()
            self.state.reset_optimizer()

        client = self.clients_of(position.round)[position.turn]
        rows = self.rows_by_client[client]
        if self.tuner.recipe.data.shuffle:
            random = np.random.RandomState([self.seed, SHUFFLE_STREAM, position.round, client])
            rows = random.permutation(rows)
        size = min(self.tuner.recipe.train.global_batch, len(rows))
        steps_done = position.round * self.settings.local_steps + position.local_step
        indices = rows.take(range(steps_done * size, (steps_done + 1) * size), mode="wrap")
        return [self.rows[int(index)] for index in indices], self.learning_rate(steps_done)

    def end(self, step: int) -> dict[str, float]:
        position = self._position(step)
        clients = self.clients_of(position.round)
        fields: dict[str, float] = {"round": position.round + 1, "client": clients[position.turn]}
        if position.local_step + 1 == self.settings.local_steps:
            self._store_weights(1 + position.turn)
        if not self.is_global(step):
            return fields

        sizes = torch.tensor([len(self.rows_by_client[client]) for client in clients])
        squares_by_rank = self.tuner.ranks.gather(self._aggregate(sizes / sizes.sum()))
        squared_error, squared_update = np.sum(squares_by_rank, axis=0)
        if squared_update > 0:
            fields["aggregation_error"] = math.sqrt(squared_error / squared_update)
        self._load_global_weights()
        return fields

    def is_global(self, step: int) -> bool:
        return step % self.period == 0

    def _position(self, step: int) -> RoundPosition:
        round_number, step_in_round = divmod(step - 1, self.period)
        turn, local_step = divmod(step_in_round, self.settings.local_steps)
        return RoundPosition(round_number, turn, local_step)

    def _store_weights(self, slot: int) -> None:
        for name in self.owner:
            whole = self.state.read(name)
            if name in self.stored:
                self.stored[name][slot] = whole

    def _load_global_weights(self) -> None:
        device = self.tuner.ranks.device
        for name, shape in self.state.shapes.items():
            if name in self.stored:
                whole = self.stored[name][GLOBAL_SLOT].to(device)
            else:
                whole = torch.empty(shape, device=device)
            dist.broadcast(whole, self.owner[name])
            self.state.write(name, whole)
        self.state.finish_writes()
        self.tuner.sharded.gather_resident()

    def _aggregate(self, weights: torch.Tensor) -> tuple[float, float]:
        """Replace this rank's global tensors by the clients' mean under `weights` [clients].

        The mean of LoRA's factors is not the mean of its updates B·A. Returns the squared norm of
        that error, and of the true mean update, over this rank's layers.
        """
        at_start = {}
        for name, stored in self.stored.items():
            if "lora_" in name:
                at_start[name] = stored[GLOBAL_SLOT].clone()
            stored[GLOBAL_SLOT] = torch.tensordot(weights, stored[1:], dims=1)

        squared_error = 0.0
        squared_update = 0.0
        for a_name in self.stored:
            if not a_name.endswith(("lora_A.weight", "lora_embedding_A")):
                continue
            b_name = "_B".join(a_name.rsplit("_A", 1))
            experts = self.expert_counts.get(self.state.parameters[a_name], 1)
            all_a, all_b = by_expert(self.stored[a_name], self.stored[b_name], experts)
            start_a, start_b = by_expert(at_start[a_name], at_start[b_name], experts)
            for expert in range(experts):
                a = all_a[:, expert]  # [1 + clients, rank, inputs]
                b = all_b[:, expert]  # [1 + clients, outputs, rank]
                # The mean of the clients' updates, as one product of stacked factors.
                left = torch.cat(list(b[1:] * weights[:, None, None]), dim=1)
                right = a[1:].flatten(0, 1)
                if self.settings.aggregate == "svd":
                    b[GLOBAL_SLOT], a[GLOBAL_SLOT] = best_of_rank(left, right, a.shape[1])
                squared_error += squared_distance(left, right, b[GLOBAL_SLOT], a[GLOBAL_SLOT])
                squared_update += squared_distance(left, right, start_b[expert], start_a[expert])
        return squared_error, squared_update


def _layer_of(parameter_name: str) -> str:
    return parameter_name.partition(".lora_")[0]
