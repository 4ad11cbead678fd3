import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_amortize.samplers.laplace import fit_gaussian


def gaussian(loc, scale):
    def evaluate(z):
        white = torch.linalg.solve_triangular(scale, (z - loc[:, None]).mT, upper=False)
        return -white.square().sum(1) / 2, -torch.linalg.solve_triangular(scale.mT, white, upper=True).mT

    return evaluate


def unit(batch, dim):
    return torch.zeros(batch, dim), torch.eye(dim).expand(batch, dim, dim)


@given(st.integers(1, 6), st.floats(-3, 2))
def test_a_gaussian_is_found_exactly(dim, log_size):
    torch.manual_seed(dim)
    scale = 10**log_size * (torch.eye(dim) + 0.7 * torch.randn(3, dim, dim).tril(-1))
    loc = 100 * 10**log_size * torch.randn(3, dim)
    fit = fit_gaussian(gaussian(loc, scale), *unit(3, dim), steps=9)
    torch.testing.assert_close(fit.loc, loc, atol=0.01 * 10**log_size, rtol=0)
    torch.testing.assert_close(fit.scale, scale, atol=0.01 * 10**log_size, rtol=0)
    assert fit.asymmetry.shape == (3, 3 * dim)
    assert fit.asymmetry.abs().max() < 0.02


@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize("with_density", [True, False])
def test_log_gamma_densities_are_fitted_and_show_their_skew(dim, with_density):
    shape = torch.tensor([2.0, 5.0, 40.0])[:, None, None]

    def evaluate(z):
        return (shape * z - z.exp()).sum(-1) if with_density else None, shape - z.exp()

    state = torch.get_rng_state()
    fit = fit_gaussian(evaluate, *unit(3, dim), steps=6)
    assert torch.equal(state, torch.get_rng_state())
    mean, sd = shape[:, 0].digamma(), shape[:, 0].polygamma(1).sqrt()
    assert ((fit.loc - mean) / sd).abs().max() < 0.15
    assert (fit.scale.diagonal(dim1=1, dim2=2) / sd).log().abs().max() < 0.2
    assert (fit.asymmetry[:, 0].diff() > 0).all()
    assert (fit.asymmetry[:, 0] < 0).all()


@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e38])
def test_a_broken_density_keeps_its_start_and_harms_no_other(dim, poison):
    def evaluate(z):
        log_p, gradient = gaussian(torch.ones(2, dim), 0.5 * unit(2, dim)[1])(z)
        log_p[0], gradient[0] = poison, poison
        return log_p, gradient

    fit = fit_gaussian(evaluate, *unit(2, dim), steps=3)
    torch.testing.assert_close(fit.loc, torch.tensor([[0.0], [1.0]]).expand(2, dim))
    torch.testing.assert_close(fit.scale, torch.tensor([1.0, 0.5])[:, None, None] * torch.eye(dim))
    assert fit.asymmetry.isfinite().all()
