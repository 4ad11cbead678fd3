"""Simulations in which some rows are wild, so that a guide learns to stand such rows.

After Wu et al. (2024), "Testing and improving the robustness of amortized Bayesian inference for cognitive
models", https://arxiv.org/abs/2412.20586.
"""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from pyro_amortize.budget import Budget
from pyro_amortize.program import supports
from pyro_amortize.program.layout import Site
from pyro_amortize.randomness import normal_like, permutation, uniform
from pyro_amortize.simulation.joint import JointDraws
from pyro_amortize.simulation.sources import Source

NEAREST, FURTHEST = 3.0, 100.0  # how far wild rows lie from the others, in their sds
CLEAN = 0.2  # of the simulations have no wild row
MAX_CLASSES = 12  # a column of so few values is a choice, and a wild one is another simulation's


class ContaminatedSource(Source):
    """Another source's simulations. In each, up to twice `share` of the rows are wild."""

    def __init__(self, rng: Generator, source: Source, share: float) -> None:
        vars(self).update(vars(source))
        self.source, self.share = source, share
        self.train_set, self.held_out = (
            self._spoilt(rng, side) for side in (source.train_set, source.held_out)
        )
        self.detail += f", in which {share:.1%} of the rows are wild"

    @property
    def has_more(self) -> bool:
        return self.source.has_more

    def next_pool(self, rng: Generator, budget: Budget, limit: int | None = None) -> list[JointDraws]:
        return self._spoilt(rng, self.source.next_pool(rng, budget, limit))

    def _spoilt(self, rng: Generator, parts: list[JointDraws]) -> list[JointDraws]:
        spoilt = []
        for part in parts:
            rate = 2 * self.share * ((uniform(rng, len(part), 1, 1) - CLEAN) / (1 - CLEAN)).clamp_min(0)
            sites = part.data.layout.sites
            observed = {
                name: _with_wild_rows(rng, x, sites[name], rate) for name, x in part.data.observed.items()
            }
            spoilt.append(replace(part, data=replace(part.data, observed=observed)))
        return spoilt


def _with_wild_rows(rng: Generator, values: Tensor, site: Site, rate: Tensor) -> Tensor:
    if values.dim() < 2:
        return values
    rows = values.reshape(len(values), values.shape[: max(site.batch_dim, 1) + 1][1:].numel(), -1).double()
    count, length, columns = rows.shape
    centre = rows.nanmedian(1, keepdim=True).values
    spread = (rows - centre).square().nanmean(1, keepdim=True).sqrt()
    # In half of the data sets the wild rows lie together, and in the others each has its own distance.
    is_cluster = uniform(rng, count, 1, 1) < 0.5
    draws = uniform(rng, 2, count, length, columns)
    side, share = torch.where(is_cluster, draws[:, :, :1], draws)
    distance = (side - 0.5).sign() * NEAREST * (FURTHEST / NEAREST) ** share.square()
    wild = centre + spread * (distance + normal_like(rng, rows))
    seen = rows.flatten(0, 1)
    seen = seen[seen.isfinite().all(1)]
    wild = torch.where((seen >= 0).all(0) & (wild < 0), centre * uniform(rng, *rows.shape), wild)
    wild = torch.where((seen % 1 == 0).all(0), wild.round(), wild)
    is_choice = torch.tensor([len(column.unique()) <= MAX_CLASSES for column in seen[:2000].T])
    wild = torch.where(is_choice.to(rows.device), rows[permutation(rng, count)], wild)
    is_wild = (uniform(rng, count, length, 1) < rate) & rows.isfinite() & wild.isfinite()
    spoilt = torch.where(is_wild, wild, rows).reshape(values.shape).to(values.dtype)
    if supports.has_tensor_bounds(site.support) or site.support.event_dim:
        return values
    return spoilt.where(site.support.check(spoilt), values)
