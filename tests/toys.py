"""Exact targets and simple guides, for the tests of samplers."""

import math

import torch

from pyro_amortize.samplers.functions import FunctionApproximation, FunctionDensity


def log_normal(value, loc, scale):
    scale = torch.as_tensor(scale)
    return -0.5 * ((value - loc) / scale) ** 2 - scale.log() - 0.5 * math.log(2 * math.pi)


def target(log_density, dim, count=1, spread=3.0, **options):
    """The same density for every data set."""

    def dispersed(rng, rows, n):
        return spread * torch.randn(len(rows), n, dim)

    return FunctionDensity(lambda z, rows: log_density(z), count, dim, dispersed, **options)


def normal_target(loc, scale, dim, count=1, **options):
    return target(lambda z: log_normal(z, loc, scale).sum(-1), dim, count, **options)


def guide(loc, scale, dim, count=1, density=True):
    def draw_weighted(rng, rows, n):
        z = torch.as_tensor(loc) + scale * torch.randn(len(rows), n, dim)
        return z, log_normal(z, torch.as_tensor(loc), scale).sum(-1)

    return FunctionApproximation(
        count, lambda rng, rows, n: draw_weighted(rng, rows, n)[0], draw_weighted if density else None
    )


def assert_right(draws, mean, sd, mean_error=0.15, sd_error=0.15):
    assert ((draws.mean(1) - mean) / sd).abs().max() < mean_error
    assert (draws.std(1) / sd).log().abs().max() < sd_error


def codes(result, row=0):
    """Of the tests that one data set failed."""
    return {failure.code for failure in result.failures[row]}
