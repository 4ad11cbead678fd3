"""What is kept of a run of chains: running moments, and draws that are thinned as the run grows."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pyro_amortize.samplers.adaptation import Chains
from pyro_amortize.samplers.convergence import Moments, chain_ess, least_ess, nested_r_hat
from pyro_amortize.samplers.integrators import State
from pyro_amortize.samplers.tensors import by_columns, spaced
from pyro_amortize.samplers.warmup import SUPERCHAINS

_MAX_BLOCK_NUMBERS = 2**19  # in the transitions that are summarised together
_COLD_WIDTHS = 10.0  # median deviations of the log density, or about 7 sds
_LEARNED_FROM = 1024  # states that are kept for tuning again


class Kept(NamedTuple):
    """Of one transition, all `(B, C, ...)`. `diverged` counts each chain's divergences so far."""

    z: Tensor
    log_p: Tensor
    diverged: Tensor
    energy: Tensor
    n_steps: Tensor


@dataclass(frozen=True)
class ChainRecord:
    """A run of `length` transitions with the tuning fixed.

    Attributes:
        wanted: The least number of draws that are kept for each data set. At most twice as many are.
        kept: Every `thinning`-th transition, in the target's own coordinates.
        window: Some states in the chains' coordinates.
    """

    chains: Chains
    wanted: int
    length: int = 0
    thinning: int = 1
    moments: Moments | None = None
    kept: tuple[Kept, ...] = ()
    window: tuple[State, ...] = ()
    diverged: Tensor | float = 0.0

    def select(self, rows: Tensor) -> Self:
        return replace(
            self,
            chains=self.chains.select(rows),
            moments=self.moments and self.moments.select(rows),
            kept=tuple(Kept(*(part[rows] for part in own)) for own in self.kept),
            window=tuple(State(*(part[rows] for part in state)) for state in self.window),
            diverged=self.diverged[rows] if isinstance(self.diverged, Tensor) else 0.0,
        )

    @property
    def has_diverged(self) -> bool:
        return bool(torch.as_tensor(self.diverged).any())

    @property
    def began_cold(self) -> bool:
        """Whether some chain began far below the heights that all of them have since reached."""
        heights = torch.stack([own.log_p for own in self.kept], 2)
        late = heights[..., heights.shape[2] // 2 :].flatten(1)
        middle = late.median(1, keepdim=True).values
        floor = middle - 10 - _COLD_WIDTHS * (late - middle).abs().median(1, keepdim=True).values
        return bool(((heights[..., 0] < floor) & (heights[..., -1] >= floor)).any())

    def r_hat(self) -> Tensor:
        """`(B, k)`, of the watched values."""
        assert self.moments is not None
        return self.moments.r_hat()

    def extended(self, length: int) -> Self:
        """Run on to this length."""
        record, size = self, self.chains.state.z.numel()
        block = max(min(_MAX_BLOCK_NUMBERS // size, (length - self.length) // 2), 4)
        while record.length < length:
            record = record._with_block(min(block, length - record.length), length)
        return record

    def _with_block(self, transitions: int, goal: int) -> Self:
        chains, diverged, length, rows = self.chains, self.diverged, self.length, []
        num_steps, count, window = chains.num_steps(), chains.state.z.shape[1], list(self.window)
        spacing = max(goal * count // _LEARNED_FROM, 1)
        for length in range(self.length + 1, self.length + transitions + 1):
            chains, info, steps = chains.step(num_steps, length)
            diverged = diverged + info.diverged
            rows.append(
                (
                    *chains.state[:2],
                    diverged,
                    info.energy,
                    (1 + chains.kernel.uses_gradient) * steps[:, None].expand(-1, count),
                )
            )
            window += [chains.state] * (length % spacing == 0)
            chains.target.meter.show(None, length / goal)
        u = torch.stack([row[0] for row in rows], 2)
        z = chains.original(u.flatten(1, 2)).view_as(u)
        values = self._watched(z)
        moments = self.moments or Moments.about(spaced(values.flatten(1, 2), min(64, count * transitions)))
        moments = moments.extended(values.unflatten(1, (SUPERCHAINS, -1)))
        kept, thinning = list(self.kept), self.thinning
        for place, row in enumerate(rows):
            if (self.length + place + 1) % thinning == 0:
                kept.append(Kept(z[:, :, place].clone(), *row[1:]))
            if len(kept) % 2 == 0 and len(kept) * count > 2 * self.wanted + count:
                kept, thinning = kept[1::2], 2 * thinning
        window = window[-max(_LEARNED_FROM // count, 8) :]
        return type(self)(
            chains, self.wanted, length, thinning, moments, tuple(kept), tuple(window), diverged
        )

    def _watched(self, z: Tensor) -> Tensor:
        """The values `(B, C, n, k)` that the verdict covers."""
        return self.chains.target.density.watched(z.flatten(1, 2)).unflatten(1, z.shape[1:3])

    def _differ_in_height(self, log_p: Tensor) -> Tensor:
        """`(B, 1)`. A spike shares its centre with the mode round it, and stands out only in this."""
        heights = (log_p - log_p.mean((1, 2), keepdim=True))[..., None]
        own = heights.unflatten(1, (SUPERCHAINS, -1)).flatten(2, 3)
        return _is_separate(heights, nested_r_hat(own.mean(2), own.square().mean(2)))

    def summary(self, num_draws: int) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """The draws in the order of the chains, the statistics of each, and those that `check` judges."""
        assert self.moments is not None and isinstance(self.diverged, Tensor)
        chains, count = self.chains, self.diverged.shape[1]
        z, log_p, diverged, energy, n_steps = (
            torch.stack(parts, 2) for parts in zip(*self.kept, strict=True)
        )
        values = self.moments.tamed(self._watched(z).unflatten(1, (SUPERCHAINS, -1))).flatten(1, 2)
        each = min(math.ceil(num_draws / count), z.shape[2])
        picks = z.shape[2] - 1 - torch.arange(each, device=z.device).flip(0) * z.shape[2] // each

        starts = z.shape[2] * torch.arange(count, device=z.device)[:, None]
        places = spaced((starts + picks).view(1, -1), num_draws)[0]

        def returned(x: Tensor) -> Tensor:
            return x.flatten(1, 2)[:, places]

        # A site that no latent moves has nothing to converge.
        is_fixed = _is_constant(values) & ~_is_constant(z).any(1, keepdim=True)
        r_hat = self.r_hat().masked_fill(is_fixed, 1.0)
        ess, returned_ess = (
            least_ess(x).masked_fill(is_fixed, math.inf) for x in (values, values[:, :, picks])
        )
        diverged[:, :, -1] = self.diverged
        so_far = returned(diverged + (self.diverged.cumsum(1) - self.diverged)[..., None])
        by_draw = {
            "diverging": so_far.diff(prepend=torch.zeros_like(so_far[:, :1])) > 0,
            "energy": returned(energy),
            "step_size": chains.step_size.repeat(1, num_draws),
            "n_steps": returned(n_steps),
        }
        sd = by_columns(lambda x: (x - x.mean((1, 2), keepdim=True)).square_().mean((1, 2)).sqrt(), z)
        statistics = {
            "r_hat": r_hat,
            "chain_ess": ess,
            "ess": returned_ess.minimum(ess).amin(1).clamp_max(num_draws),
            "sd": sd,
            "log_p": chains.state.log_p,
            "has_twins": _has_twins(z[:, :, -1]),
            "is_separate": _is_separate(values, r_hat) | self._differ_in_height(log_p),
        }
        if chains.kernel.uses_gradient:
            statistics["divergences"] = self.diverged.sum(1)
            share = statistics["divergences"] / (count * self.length)
            statistics["divergent_share"] = share[:, None] * _where_diverged(z, diverged, sd)
        return returned(z), by_draw, statistics


def _is_constant(values: Tensor) -> Tensor:
    return values.amin((1, 2)) == values.amax((1, 2))


def _has_twins(z: Tensor) -> Tensor:
    """Deep in a funnel, rounding makes two coordinates equal in every chain."""
    sums = z.double().cumsum(1)[:, [z.shape[1] // 2, -1]].prod(1).sort(1).values
    return (sums.diff() == 0).any(1)


def _is_separate(values: Tensor, r_hat: Tensor) -> Tensor:
    """`(B, k)`: whether superchains stand apart in a coordinate in which each has settled by itself."""
    if not (is_apart := r_hat > 1.5).any():
        return is_apart
    worst = r_hat.topk(min(r_hat.shape[1], 16)).indices
    own = values.take_along_dim(worst[:, None, None], 3).unflatten(1, (SUPERCHAINS, -1))
    ess = chain_ess(own.flatten(0, 1)).unflatten(0, (-1, SUPERCHAINS)).median(1).values
    is_settled = (ess > max(2 * own.shape[2], 10)) | ~is_apart.gather(1, worst)
    return is_apart & is_settled.all(1, keepdim=True)


def _where_diverged(z: Tensor, so_far: Tensor, sd: Tensor) -> Tensor:
    """`(B, d)`: the coordinates in which the divergences lie furthest off centre. There is at least one."""
    if not so_far.any():
        return torch.ones_like(sd, dtype=torch.bool)
    counts = so_far.diff(dim=2, prepend=torch.zeros_like(so_far[:, :, :1])).to(z)
    weights = counts - counts.mean((1, 2), keepdim=True)
    offsets = ((weights.flatten(1)[:, None] @ z.flatten(1, 2))[:, 0] / sd).abs().nan_to_num(0.0, 0.0)
    return offsets >= 0.7 * offsets.amax(1, keepdim=True)
