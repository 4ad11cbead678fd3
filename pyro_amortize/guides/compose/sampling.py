"""Drawing the global sites under a learned likelihood, as it is."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Generator, Tensor

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.guides.compose.pooled import Pooled
from pyro_amortize.randomness import permutation
from pyro_amortize.samplers.functions import FunctionApproximation
from pyro_amortize.samplers.interfaces import Approximation
from pyro_amortize.samplers.ladder import run_ladder
from pyro_amortize.samplers.laplace import fit_gaussian
from pyro_amortize.samplers.result import Result

MODE_GROUPS = 30  # up to here the network can weigh separate modes against each other
PARTICLES = 512


class GlobalSampler:
    """Follows the mode from a few groups to all.

    A wide search would find the network's errors in the prior's tails, which many groups magnify into modes.
    """

    def __init__(self, rng: Generator, pooled: Pooled) -> None:
        self.rng, self.pooled = rng, pooled

    @torch.no_grad()
    def draw(self, n: int) -> Result:
        pooled, count = self.pooled, MODE_GROUPS
        if pooled.count <= count:
            return self._search(pooled.count, n)
        best = pooled.posterior(pooled.log_likelihood(count))(self._particles).argmax(1)
        loc, scale = self._particles[0, best], (self._particles[0].std(0) / 2).diag()[None]
        while count < pooled.count:
            count = min(4 * count, pooled.count)
            target = pooled.posterior(pooled.log_likelihood(count))
            loc, scale, _ = fit_gaussian(target.value_and_grad, loc, scale / 2, 3)
        starts = normal_draws(loc[0], scale[0])
        return run_ladder(
            self.rng, pooled.posterior(pooled.log_likelihood(count), starts), from_draws(starts), None, n
        )

    @torch.no_grad()
    def has_other_mode(self, centre: Tensor) -> bool:
        """Whether a few groups like these would leave a mode apart from `centre`.

        Many groups would choose between the two by the network's error, which recentring cannot see.
        """
        if self.pooled.count <= MODE_GROUPS:
            return False
        height = self.pooled.posterior(self.pooled.log_likelihood(MODE_GROUPS))
        ends = height(self._particles).minimum(height(centre[None, None]))
        is_apart = height((self._particles + centre) / 2) < ends - CRITERIA.mode_valley
        return bool(is_apart.float().mean() > CRITERIA.max_other_mode_share)

    @cached_property
    def _particles(self) -> Tensor:
        return self._search(MODE_GROUPS, PARTICLES).draws

    def _search(self, count: int, n: int) -> Result:
        return run_ladder(self.rng, self.pooled.posterior(self.pooled.log_likelihood(count)), None, None, n)


def raw_approximation(pooled: Pooled) -> Approximation:
    """Of all latents."""
    dtype = pooled.data.layout.dtype
    return pooled.with_locals(
        from_draws(lambda rng, n: GlobalSampler(rng, pooled).draw(n).draws[0].to(dtype))
    )


def from_draws(draw: Callable[[Generator, int], Tensor]) -> Approximation:
    """For one data set, from a function that gives draws (n, d)."""
    return FunctionApproximation(1, lambda rng, _, n: draw(rng, n)[None])


def normal_draws(loc: Tensor, scale: Tensor) -> Callable[[Generator, int], Tensor]:
    return lambda rng, n: loc + loc.new_empty(n, len(loc)).normal_(generator=rng) @ scale.T


def resampled(theta: Tensor) -> Callable[[Generator, int], Tensor]:
    return lambda rng, n: theta[permutation(rng, max(n, len(theta)))[:n] % len(theta)]
