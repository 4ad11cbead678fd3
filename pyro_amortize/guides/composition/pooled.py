"""A composed network applied to one data set."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from pyro_amortize.errors import DataError
from pyro_amortize.guides.composition.fitting import GROUPS, Composed
from pyro_amortize.guides.composition.groups import Groups, features
from pyro_amortize.guides.frames import TAIL_SHARE
from pyro_amortize.program.layout import Datasets
from pyro_amortize.program.program import Program
from pyro_amortize.refinement import Checked, Proposal, Target, explore, fit_gaussian, refine
from pyro_amortize.refinement.problem import density, density_and_gradient
from pyro_amortize.refinement.recentring import MANY_GROUPS, LogDensity, Pool

CHUNK = 2**14  # groups that a network sees at once
SIMULATED_TOGETHER = 1024  # groups in one run of the model
SIMULATED_ELEMENTS = 2**19
STARTS = 512
MODE_GROUPS = 30  # up to here the network can weigh separate modes against each other


class Pooled:
    """The groups' summed scores, with the prior of `target` counted once. Draws are in free coordinates."""

    has_density = False

    @torch.no_grad()
    def __init__(
        self, composed: Composed, program: Program, data: Datasets, target: Program | None = None
    ) -> None:
        self.network, self.program, self.data = composed.network, program, data
        self.table = composed.coverage.tables[1]
        plate = str(self.table.axis)
        sizes, layout = self.network.sizes, data.layout
        if (layout.global_size, layout.local_size) != (sizes.global_size, sizes.local_size):
            raise DataError(
                "These arguments give the latent sites other shapes than the guide was built for. Only the "
                f"size of '{plate}' may change."
            )
        self.fresh = Groups(program, plate, data, SIMULATED_TOGETHER)
        self.few = Groups(target or program, plate, data, GROUPS)
        self.scaled = self.network.columns(features(self.table, data)).float()
        self.all_rows = torch.arange(1, device=self.scaled.device)
        # Sums over many groups magnify rounding errors too.
        self.precise = copy.deepcopy(self.network.likelihood).double()
        spread = 1 / self.precise.scaler.factor
        self.pool = Pool(
            self._phi(self.scaled[0]), self.precise.psi, self.few.log_prior, spread, self._simulate
        )
        self.log_likelihood = self._log_likelihood(self.fresh.count)

    @property
    def simulated_groups(self) -> int:
        return self.fresh.tally.attempted * SIMULATED_TOGETHER

    @property
    def has_few_groups(self) -> bool:
        return self.fresh.count < MANY_GROUPS

    def draw(self, rows: Tensor, n: int) -> Tensor:
        """Raw draws (1, n, size) of all latent sites."""
        return self.with_locals(self.raw(n).draws[0])[0]

    @torch.no_grad()
    def raw(self, n: int) -> Checked:
        """The global sites under the network's likelihood, as it is.

        The mode is followed from a few groups to all. A wide search would find the network's errors in the
        prior's far tails, which many groups magnify into modes.
        """
        if self.fresh.count <= MODE_GROUPS:
            return self._explore(self.fresh.count, n)
        cloud, count = self._cloud, MODE_GROUPS
        best = self.target(self._log_likelihood(count)).log_density(cloud, self.all_rows).argmax(1)
        loc, scale = cloud[0, best], (cloud[0].std(0) / 2).diag()[None]
        while count < self.fresh.count:
            count = min(4 * count, self.fresh.count)
            target = self.target(self._log_likelihood(count))
            loc, scale, _ = fit_gaussian(
                partial(density_and_gradient, target, rows=self.all_rows), loc, scale / 2, 3
            )

        def near(rows: Tensor, n: int) -> Tensor:
            return loc + loc.new_empty(1, n, loc.shape[1]).normal_() @ scale.mT

        trusted = torch.zeros_like(self.all_rows, dtype=torch.bool)
        return refine(replace(target, dispersed=near), Proposal(near, None), trusted, n)

    @torch.no_grad()
    def has_rival_modes(self, centre: Tensor) -> bool:
        """Whether a few groups like these would leave a mode apart from `centre`.

        Many groups would choose between the two by the network's error, which recentring cannot see.
        """
        if self.fresh.count <= MODE_GROUPS:
            return False
        height = self.target(self._log_likelihood(MODE_GROUPS)).log_density
        ends = height(self._cloud, self.all_rows).minimum(height(centre[None, None], self.all_rows))
        return bool((height((self._cloud + centre) / 2, self.all_rows) < ends - 3).float().mean() > 0.02)

    def is_in_reach(self, theta: Tensor) -> bool:
        least, most = self.precise.reach
        return bool(((theta < least) | (theta > most)).any(1).float().mean() < 0.02)

    def target(self, log_likelihood: LogDensity) -> Target:
        def log_density(z: Tensor, rows: Tensor) -> Tensor:
            return (log_likelihood(z[0]) + self.few.log_prior(z[0]))[None]

        return Target(log_density, True, lambda rows, n: self.few.prior_draws(n).double()[None])

    @torch.no_grad()
    def with_locals(self, theta: Tensor, heavy: bool = False) -> tuple[Tensor, Tensor]:
        """All latents (1, n, size) given the global ones (n, d), and the local ones' log density (1, n)."""
        layout, count = self.data.layout, self.fresh.count
        theta = theta.to(layout.dtype)
        z, log_q = theta.new_empty(len(theta), layout.size), theta.new_zeros(len(theta))
        z[:, : layout.global_size] = theta
        if self.network.locals:
            local = z[:, layout.global_size :].unflatten(1, (count, -1))
            step = max(CHUNK // count, 1)
            for first in range(0, len(theta), step):
                draws = slice(first, first + step)
                for start in range(0, count, CHUNK):
                    groups = slice(start, start + CHUNK)
                    frame = self.network.locals.frame(
                        self.network.known(self.scaled[:, groups], theta[draws]), z.dtype
                    )
                    drawn, log_local = frame.weighted(1, None, heavy * TAIL_SHARE / count)
                    local[draws, groups] = drawn.view_as(local[draws, groups])
                    log_q[draws] += log_local.view(len(theta[draws]), -1).sum(1)
        return z[None], log_q[None]

    @cached_property
    def _cloud(self) -> Tensor:
        """Draws (1, n, d) as if a few groups had the features that all have on average."""
        return self._explore(MODE_GROUPS, STARTS).draws

    def _explore(self, count: int, n: int) -> Checked:
        target = self.target(self._log_likelihood(count))
        starts = target.dispersed(self.all_rows, STARTS)
        return explore(target, starts[0, density(target, starts, self.all_rows).argmax(1)], n)

    def _log_likelihood(self, count: int) -> LogDensity:
        total = count * self.pool.phi.mean(0, dtype=torch.float64)
        return lambda theta: self.precise.psi(theta) @ total

    def _phi(self, scaled: Tensor) -> Tensor:
        return torch.cat([self.network.likelihood.phi(part) for part in scaled.split(CHUNK // 4)])

    def _simulate(self, theta: Tensor, count: int) -> Iterator[Tensor]:
        runs, step = (
            math.ceil(count / SIMULATED_TOGETHER),
            max(SIMULATED_ELEMENTS // self.fresh.template.layout.elements, 1),
        )
        for start in range(0, runs, step):
            for part in self.fresh.simulate(theta.expand(min(step, runs - start), -1)):
                yield self._phi(self.network.columns(features(self.table, part.data)).flatten(0, 1).float())
