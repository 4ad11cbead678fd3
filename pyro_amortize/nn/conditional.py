"""A density of some columns given others, for any kind of column."""

from dataclasses import replace

import torch
from torch import Generator, Tensor, nn

from pyro_amortize.budget import Budget
from pyro_amortize.nn.estimators.base import Regime
from pyro_amortize.nn.estimators.flow import FlowOptions
from pyro_amortize.nn.factors import FactorConfig, PretrainedFactor
from pyro_amortize.randomness import uniform_like
from pyro_amortize.summaries.layers import Scaler

WIDTH = 96
MAX_DISTINCT = 0.9  # a column with a larger share of distinct values is continuous


class Conditional(nn.Module):
    """A whitened flow for `values` (n, d) given others (n, k). It draws only within the range of these."""

    def __init__(self, rng: Generator, given: Tensor, values: Tensor, budget: Budget) -> None:
        super().__init__()
        self.ties, self.limits = Ties(values), values.aminmax(dim=0)
        self.scaler = Scaler(given.shape[1])
        sizes = given.shape[1], 0, values.shape[1], WIDTH
        config = FactorConfig.chosen(*sizes, FlowOptions(), Regime(len(given)))
        self.factor = replace(config, kind=PretrainedFactor.__name__, preconditioner="linear").build()
        self.to(given.device).scaler.fit(given)
        self.factor.initialise(self.scaler(given), self.ties.spread(rng, values), budget)

    def examples(self, rng: Generator, given: Tensor, values: Tensor) -> dict[str, Tensor]:
        """A batch for `loss`, and for that of the factor's pretraining."""
        return {"features": self.scaler(given), "z": self.ties.spread(rng, values)[:, None]}

    def loss(self, rng: Generator, batch: dict[str, Tensor], progress: float) -> Tensor:
        return self.factor.loss(
            rng, batch["features"], batch["features"][:, :0].float(), batch["z"], progress
        )

    def sample(self, rng: Generator, given: Tensor) -> Tensor:
        drawn = self.factor(self.scaler(given), given[:, :0].float(), given.dtype).sample(rng, 1)[:, 0]
        return self.ties.snap(drawn.clamp(*self.limits))


class Ties:
    """Spreads a column's tied values over the gaps between them, since a flow cannot put mass on a point."""

    def __init__(self, values: Tensor) -> None:
        distinct = enumerate(column.unique() for column in values.T)
        self.levels = {index: found for index, found in distinct if len(found) < MAX_DISTINCT * len(values)}

    def spread(self, rng: Generator, values: Tensor) -> Tensor:
        values = values.clone()
        for index, levels in self.levels.items():
            edges, cells = _edges(levels), _cells(levels, values[:, index])
            values[:, index] = edges[cells].lerp(edges[cells + 1], uniform_like(rng, values[:, index]))
        return values

    def snap(self, values: Tensor) -> Tensor:
        """Each value's nearest level, which undoes `spread`."""
        values = values.clone()
        for index, levels in self.levels.items():
            values[:, index] = levels[_cells(levels, values[:, index])]
        return values


def _edges(levels: Tensor) -> Tensor:
    halves = levels.diff() / 2 if len(levels) > 1 else torch.ones_like(levels)
    return torch.cat([levels[:1] - halves[:1], levels[:-1] + halves, levels[-1:] + halves[-1:]])


def _cells(levels: Tensor, column: Tensor) -> Tensor:
    return torch.bucketize(column.contiguous(), _edges(levels)[1:-1])
