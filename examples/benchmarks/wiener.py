"""The exact density of a drift-diffusion trial that starts midway, with unit noise."""

import math

import pyro.distributions as dist
import torch
from pyro.distributions import constraints


class Wiener(dist.TorchDistribution):
    """Of (choice, time), by the series of Navarro and Fuss (2009), https://doi.org/10.1016/j.jmp.2009.02.003.

    Below 1 ms after the delay, where the density is under exp(-30), it is continued by a steep wall.
    """

    arg_constraints = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, drift, bound, delay):
        self.drift, self.bound, self.delay = torch.broadcast_tensors(drift, bound, delay)
        super().__init__(self.drift.shape, torch.Size([2]), validate_args=False)

    def log_prob(self, value):
        choice, gap = value[..., 0], value[..., 1] - self.delay
        time = gap.clamp_min(1e-3)
        u = time / self.bound**2
        early, late = u.clamp_max(0.2), u.clamp_min(0.2)
        short = (1 - 3 * (-1 / early).exp() + 5 * (-3 / early).exp()).log() - 1 / (8 * early)
        short = short - 1.5 * early.log() - 0.5 * math.log(8 * math.pi)
        long = math.log(math.pi) - math.pi**2 * late / 2 + (-3 * (-4 * math.pi**2 * late).exp()).log1p()
        tilt = (choice - 0.5) * self.drift * self.bound - self.drift**2 * time / 2
        return torch.where(u < 0.2, short, long) + tilt - 2 * self.bound.log() + 1e3 * (gap - time)
