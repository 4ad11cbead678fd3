"""A compositional amortizer applied to one data set: the groups' summed scores, and their local factor."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.guides.compose.groups import GROUPS, Groups, features
from pyro_amortize.guides.compose.likelihood import Likelihood
from pyro_amortize.guides.compose.recentring import MANY_GROUPS, Pool
from pyro_amortize.nn.factorised import Factorised
from pyro_amortize.nn.factors import Factor
from pyro_amortize.nn.tables import Table
from pyro_amortize.nn.whitening import Whitened
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.samplers.functions import FunctionDensity
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.summaries.layers import Scaler

CHUNK = 2**12  # groups that a network sees at once
SIMULATED_TOGETHER = 1024  # groups in one run of the model
SIMULATED_ELEMENTS = 2**19


class Pooled:
    """The learned likelihood of all groups, with the prior of `target` counted once.

    Attributes:
        count: The number of groups.
        few: The target on a few groups, for its prior.
    """

    @torch.no_grad()
    def __init__(
        self,
        table: Table,
        columns: Scaler,
        likelihood: Likelihood,
        local: Factor | None,
        program: Program,
        data: Datasets,
        target: Program,
    ) -> None:
        self.table, self.columns, self.likelihood, self.local, self.data = (
            table,
            columns,
            likelihood,
            local,
            data,
        )
        self.fresh = Groups(program, str(table.axis), data, SIMULATED_TOGETHER)
        self.few, self.count = Groups(target, str(table.axis), data, GROUPS), self.fresh.count
        self.scaled = columns(features(table, data)).float()
        # Sums over many groups magnify rounding errors too.
        self.precise = copy.deepcopy(likelihood).double()
        spread = 1 / self.precise.scaler.factor
        self.pool = Pool(
            self._phi(self.scaled[0]), self.precise.psi, self.few.log_prior, spread, self._simulate
        )

    @property
    def simulated_groups(self) -> int:
        return self.fresh.tally.attempted * SIMULATED_TOGETHER

    @property
    def has_few_groups(self) -> bool:
        return self.count < MANY_GROUPS

    def is_in_reach(self, theta: Tensor) -> bool:
        least, most = self.precise.reach
        return bool(((theta < least) | (theta > most)).any(1).float().mean() < CRITERIA.max_out_of_reach)

    def log_likelihood(self, count: int) -> Callable[[Tensor], Tensor]:
        """Of so many groups, each with the statistics that all have on average."""
        total = count * self.pool.phi.mean(0, dtype=torch.float64)
        return lambda theta: self.precise.psi(theta) @ total

    def posterior(
        self,
        log_likelihood: Callable[[Tensor], Tensor],
        starts: Callable[[Generator, int], Tensor] | None = None,
    ) -> FunctionDensity:
        """Of the global coordinates. `starts` gives points (n, d) for a search, in place of prior draws."""
        draw = starts or self.few.prior_draws

        def log_density(z: Tensor, rows: Tensor) -> Tensor:
            return (log_likelihood(z[0]) + self.few.log_prior(z[0]))[None]

        return FunctionDensity(
            log_density, 1, self.data.layout.global_size, lambda rng, _, n: draw(rng, n).double()[None]
        )

    def with_locals(self, top: Approximation) -> Any:
        """The approximation of all latents, from one of the global coordinates."""
        local, layout = self.local, self.data.layout
        if local is None:
            return top

        def given(rows: Tensor, theta: Tensor) -> Whitened:
            known = self.likelihood.local_inputs(self.scaled, theta[0])
            return local(known, known[:, :0].float(), layout.dtype)

        return Factorised(top, given, torch.arange(1, device=self.scaled.device), layout)

    def _phi(self, scaled: Tensor) -> Tensor:
        return torch.cat([self.likelihood.phi(part) for part in scaled.split(CHUNK)])

    def _simulate(self, rng: Generator, theta: Tensor, count: int) -> Iterator[Tensor]:
        runs = math.ceil(count / SIMULATED_TOGETHER)
        step = max(SIMULATED_ELEMENTS // self.fresh.template.elements, 1)
        for start in range(0, runs, step):
            for part in self.fresh.simulate(rng, theta.expand(min(step, runs - start), -1)):
                yield self._phi(self.columns(features(self.table, part.data)).flatten(0, 1).float())
