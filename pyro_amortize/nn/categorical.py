"""q(z) = q(discrete) q(continuous | discrete), for a few small discrete latents."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from pyro_amortize.nn.estimators.base import standard_normal_log_prob
from pyro_amortize.nn.whitening import Pushforward, Whitened
from pyro_amortize.randomness import choices, uniform
from pyro_amortize.summaries.layers import ResidualMLP, squash


class Categories(nn.Module):
    """One categorical distribution over all joint values of the discrete coordinates.

    In unconstrained coordinates a value k of K is the k-th of K equal slices of a standard normal, so q is
    that normal with each slice reweighted, and its density is exact.

    Args:
        counts: The number of values of each discrete coordinate, by its position in z.
        size: The length of z.
    """

    counts: Tensor

    def __init__(self, counts: dict[str, int], size: int, inputs: int, width: int) -> None:
        super().__init__()
        self.discrete_at = [int(position) for position in counts]
        self.continuous_at = [position for position in range(size) if position not in self.discrete_at]
        self.total = math.prod(counts.values())
        self.register_buffer("counts", torch.tensor(list(counts.values())))
        self.logits = ResidualMLP(inputs, self.total, width, 2)

    def forward(self, features: Tensor, summary: Tensor) -> Tensor:
        return self.logits(torch.cat([squash(features), summary], 1)).log_softmax(1)

    def coordinates(self, joint: Tensor, shares: Tensor, dtype: torch.dtype) -> Tensor:
        """The points (B, n, k) at these `shares` of the slices of each joint value (B, n)."""
        values = joint[..., None] // self._strides % self.counts
        within = 0.001 + 0.998 * shares.double()
        return torch.special.ndtri((values + within) / self.counts).to(dtype)

    def log_prob(self, log_probs: Tensor, discrete: Tensor) -> Tensor:
        joint = (self._values(discrete) * self._strides).sum(-1)
        return log_probs.gather(1, joint) + math.log(self.total) + standard_normal_log_prob(discrete).float()

    def inputs(self, features: Tensor, summary: Tensor, discrete: Tensor) -> tuple[Tensor, Tensor]:
        """What the continuous factor reads for each draw: the data, and each value's size and indicator."""
        values = self._values(discrete).flatten(0, 1)
        hot = [functional.one_hot(values[:, i], count) for i, count in enumerate(self.counts.tolist())]
        features, summary = (part.repeat_interleave(discrete.shape[1], 0) for part in (features, summary))
        return torch.cat([features, 2 * values / self.counts - 1, *hot], 1), summary

    def continuous(self, z: Tensor) -> Tensor:
        """(B n, 1, k). With no continuous latent, one dummy coordinate keeps every path the same."""
        kept = z[..., self.continuous_at]
        if not self.continuous_at:  # the place within a slice, which says nothing of the value
            share = torch.special.ndtr(z[..., :1].double()) * self.counts[0] % 1
            kept = torch.special.ndtri(share.clamp(1e-6, 1 - 1e-6)).to(z.dtype)
        return kept.flatten(0, 1)[:, None]

    @property
    def _strides(self) -> Tensor:
        return self.counts.cumprod(0) // self.counts

    def _values(self, discrete: Tensor) -> Tensor:
        return (torch.special.ndtr(discrete.double()) * self.counts).long().minimum(self.counts - 1)


@dataclass(frozen=True)
class Mixed(Pushforward):
    """Discrete coordinates from `categories`, and continuous ones from `factor(features, summary)`."""

    categories: Categories
    factor: Callable[[Tensor, Tensor], Whitened]
    features: Tensor
    summary: Tensor
    typical: Whitened  # the continuous factor at the middle discrete values

    @property
    def has_density(self) -> bool:
        return self.typical.has_density

    def __len__(self) -> int:
        return len(self.features)

    def select(self, rows: Tensor) -> Self:
        own = {"features": self.features[rows], "summary": self.summary[rows]}
        return replace(self, typical=self.typical.select(rows), **own)  # type: ignore[arg-type]

    @torch.no_grad()
    def sample(self, rng: Generator, n: int) -> Tensor:
        discrete, _ = self._draw_discrete(rng, n)
        return self._joined(discrete, self._given(discrete).sample(rng, 1))

    @torch.no_grad()
    def sample_and_log_prob(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        discrete, log_q = self._draw_discrete(rng, n)
        continuous, log_rest = self._given(discrete).sample_and_log_prob(rng, 1)
        log_q = log_q + log_rest.view_as(log_q) if self.categories.continuous_at else log_q
        return self._joined(discrete, continuous), log_q

    def log_prob(self, z: Tensor) -> Tensor:
        discrete = z[..., self.categories.discrete_at]
        log_q = self.categories.log_prob(self._log_probs(), discrete)
        if not self.categories.continuous_at:
            return log_q
        return log_q + self._given(discrete).log_prob(self.categories.continuous(z)).view_as(log_q)

    def transport(self, noise: Tensor) -> Tensor:
        levels = torch.special.ndtr(noise[..., self.categories.discrete_at[0]])
        joint = torch.searchsorted(self._log_probs().exp().cumsum(1)[:, :-1].contiguous(), levels)
        discrete = self.categories.coordinates(
            joint, torch.special.ndtr(noise[..., self.categories.discrete_at]), self.typical.loc.dtype
        )
        return self._joined(discrete, self._given(discrete).transport(self.categories.continuous(noise)))

    def _log_probs(self) -> Tensor:
        floor = self.tail_share / 10  # spread over all values
        probs = self.categories(self.features, self.summary).exp()
        return ((1 - floor) * probs + floor / self.categories.total).log()

    def _draw_discrete(self, rng: Generator, n: int) -> tuple[Tensor, Tensor]:
        log_probs = self._log_probs()
        joint = choices(rng, log_probs.exp().nan_to_num(1), n)
        shares = uniform(rng, *joint.shape, len(self.categories.discrete_at))
        discrete = self.categories.coordinates(joint, shares, self.typical.loc.dtype)
        return discrete, self.categories.log_prob(log_probs, discrete)

    def _given(self, discrete: Tensor) -> Whitened:
        given = self.factor(*self.categories.inputs(self.features, self.summary, discrete))
        return replace(given, tail_share=self.tail_share)

    def _joined(self, discrete: Tensor, continuous: Tensor) -> Tensor:
        at, rest = self.categories.discrete_at, self.categories.continuous_at
        z = discrete.new_empty(*discrete.shape[:2], len(at) + len(rest))
        z[..., at], z[..., rest] = discrete, continuous.view(*discrete.shape[:2], -1)[..., : len(rest)]
        return z
