"""A learned simulator, q(z) q(data | z), that stands in for the real one when its simulations run out.

The data given the latents are often far easier to learn than the reverse (Papamakarios et al. 2019,
https://arxiv.org/abs/1805.07226), and each row of a set is one more example of them.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.budget import Budget
from pyro_amortize.guides.npe.network import PosteriorAmortizer
from pyro_amortize.nn.encoder import Inputs
from pyro_amortize.nn.estimators import FlowOptions, Regime
from pyro_amortize.nn.factors import FactorConfig, PretrainedFactor
from pyro_amortize.nn.tables import Rows
from pyro_amortize.program.layout import join
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.summaries.layers import Scaler

MAX_COLUMNS = 16  # of the latents, and of a row of data

Pairs = dict[str, Tensor]  # the arguments "given" and "values" of a `Conditional`

WIDTH = 96
MAX_DISTINCT = 0.9  # a column with a larger share of distinct values is continuous


def learnable_columns(base: PosteriorAmortizer) -> list[int]:
    """The columns of the last table that a surrogate must draw. There are none where no surrogate suits."""
    vector, last = base.encoder.tables[0], base.encoder.tables[-1]
    columns = list(range(last.covariates, last.columns))
    if last is vector:
        columns = [column for column in columns if base.main.preconditioner.is_relevant(column)]
    elif last.form != "set" or len(base.encoder.tables) > 2 or vector.columns > vector.covariates:
        return []
    is_small = max(len(columns), base.main.size) <= MAX_COLUMNS
    return columns if is_small and not base.local and not base.categories else []


class Surrogate:
    """Takes the covariates and sizes of real simulations, and draws new latents and data for them.

    Attributes:
        prior, likelihood: q(z | covariates), and q(row | z, covariates). They start untrained.
    """

    def __init__(self, base: PosteriorAmortizer, pilot: list[JointDraws], budget: Budget) -> None:
        self.encoder, self.columns = base.encoder, learnable_columns(base)
        z = torch.cat([part.z[:, 0] for part in pilot])
        self.scaler = Scaler(z.shape[1]).to(z.device)
        self.scaler.fit(z)
        self.prior, self.likelihood = (Conditional(**pairs, budget=budget) for pairs in self.pairs(pilot))

    def pairs(self, parts: list[JointDraws]) -> tuple[Pairs, Pairs]:
        """What `prior` and `likelihood` learn from."""
        priors, likelihoods = [], []
        for part in parts:
            tables, z = self.encoder.extract(part.data), part.z[:, 0].double()
            rows = tables[-1].values[tables[-1].present][:, self.columns]
            priors.append({"given": self._shared_covariates(tables), "values": z})
            likelihoods.append({"given": self._given(tables, z), "values": rows})
        return join(priors), join(likelihoods)

    def simulate(self, real: JointDraws, copies: int) -> Inputs:
        """So many new examples for each real one, as the encoder would prepare them."""
        tables = self.encoder.extract(real.data[torch.arange(len(real), device=real.z.device).repeat(copies)])
        z = self.prior.sample(self._shared_covariates(tables))
        values, present = tables[-1].values, tables[-1].present
        rows = values[present]
        rows[:, self.columns] = self.likelihood.sample(self._given(tables, z))
        values[present] = rows
        return self.encoder.prepare_rows(tables) | {"z": z[:, None].to(real.z.dtype)}

    def _shared_covariates(self, tables: list[Rows]) -> Tensor:
        """With a last column of zeros, since a network needs an input."""
        return functional.pad(tables[0].values[:, 0, : self.encoder.tables[0].covariates], (0, 1))

    def _given(self, tables: list[Rows], z: Tensor) -> Tensor:
        """For each row that is present, the latents and the covariates."""
        own, scaled = tables[-1], self.scaler(z)
        shared = [scaled, torch.special.ndtr(scaled)]  # a latent on an interval is linear in the second
        if len(tables) > 1:
            shared.append(self._shared_covariates(tables)[:, :-1])
        repeated = torch.cat(shared, 1)[:, None].expand(-1, own.values.shape[1], -1)
        return torch.cat([repeated, own.values[..., : self.encoder.tables[-1].covariates]], 2)[own.present]


class Conditional(nn.Module):
    """A whitened flow for `values` (n, d) given others (n, k). It draws only within the range of these."""

    def __init__(self, given: Tensor, values: Tensor, budget: Budget) -> None:
        super().__init__()
        self.ties, self.limits = Ties(values), values.aminmax(dim=0)
        self.scaler = Scaler(given.shape[1])
        sizes = given.shape[1], 0, values.shape[1], WIDTH
        config = FactorConfig.chosen(*sizes, FlowOptions(), Regime(len(given)))
        self.factor = replace(config, kind=PretrainedFactor.__name__, preconditioner="linear").build()
        self.to(given.device).scaler.fit(given)
        self.factor.initialise(self.scaler(given), self.ties.spread(values), budget)

    def examples(self, given: Tensor, values: Tensor) -> dict[str, Tensor]:
        """A batch for `loss`, and for that of the factor's pretraining."""
        return {"features": self.scaler(given), "z": self.ties.spread(values)[:, None]}

    def loss(self, batch: dict[str, Tensor], progress: float) -> Tensor:
        return self.factor.loss(batch["features"], batch["features"][:, :0].float(), batch["z"], progress)

    def sample(self, given: Tensor) -> Tensor:
        drawn = self.factor(self.scaler(given), given[:, :0].float(), given.dtype).sample(1)[:, 0]
        return self.ties.snap(drawn.clamp(*self.limits))


class Ties:
    """Spreads a column's tied values over the gaps between them, since a flow cannot put mass on a point."""

    def __init__(self, values: Tensor) -> None:
        distinct = enumerate(column.unique() for column in values.T)
        self.levels = {index: found for index, found in distinct if len(found) < MAX_DISTINCT * len(values)}

    def spread(self, values: Tensor) -> Tensor:
        values = values.clone()
        for index, levels in self.levels.items():
            edges, cells = _edges(levels), _cells(levels, values[:, index])
            values[:, index] = edges[cells].lerp(edges[cells + 1], torch.rand_like(values[:, index]))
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
