"""The `federated` section of a recipe."""

from typing import Literal, Self

from pydantic import Field, model_validator

from safetune.recipe.section import Section


class FederatedSection(Section):
    """Simulated federated learning: clients train in turn, and their adapters are averaged."""

    clients: int = Field(ge=1)
    """The number of simulated clients among which the training rows are split."""
    per_round: int | None = Field(None, ge=1)
    """The number of clients that are drawn for each round. If unset, all of them take part."""
    rounds: int = Field(ge=1)
    """The number of rounds. In each, the clients train locally and their adapters are then
    aggregated."""
    local_steps: int = Field(ge=1)
    """The number of optimizer steps that each client takes in a round."""
    split: Literal["iid", "column", "dirichlet"] = "iid"
    """How rows are split among the clients. `iid` splits them at random. `column` gives all rows
    with the same value in `column` to one client. `dirichlet` spreads each value's rows over the
    clients in shares drawn from a Dirichlet distribution."""
    column: str | None = None
    """The data column that `split: column` and `split: dirichlet` group rows by."""
    concentration: float = Field(0.5, gt=0)
    """The parameter of the Dirichlet distribution. A smaller value gives a more skewed split."""
    aggregate: Literal["fedavg", "svd"] = "fedavg"
    """How the clients' adapters are combined. `fedavg` averages each tensor. `svd` takes the best
    approximation of rank `adapter.r` to the mean of their weight updates."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.per_round is not None and self.per_round > self.clients:
            raise ValueError("per_round is more than clients")
        needs_column = self.split != "iid"
        has_column = self.column is not None
        if needs_column != has_column:
            raise ValueError(
                "split: column and split: dirichlet need a column, and split: iid takes none"
            )
        return self
