import os
from functools import partial

import numpy as np
import pytest
import torch
from pyro import poutine

from examples.benchmarks.large import LARGE, MODELS
from examples.benchmarks.speed import draws, large, small
from examples.benchmarks.workloads import load

FIXED_SIZES = {"ratings", "disease_map", "markers", "outbreak"}  # in their Stan programs


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def near_zero(site):
    """On the unconstrained scale. An epidemic needs a small seed."""
    z = 0.3 * torch.randn(site["value"].shape) - 9 * (site["name"] == "seed")
    return torch.distributions.transform_to(site["fn"].support)(z)


@pytest.mark.parametrize("name", [*small.COUNTS, *LARGE])
def test_a_stan_program_has_the_density_of_the_pyro_model(name, float64):
    stanli = pytest.importorskip("stanli")
    from examples.benchmarks import stan_peer

    if name == "radon" and "PYRO_AMORTIZE_DATA" not in os.environ:
        pytest.skip("needs PYRO_AMORTIZE_DATA")
    workload = partial(LARGE[name], scale=0.02) if name in LARGE.keys() - FIXED_SIZES else MODELS[name]
    (model, data), code = load(workload), (stan_peer.PROGRAMS / f"{name}.stan").read_text()
    arguments, declared = data(0), stan_peer.declared(code, "parameters")
    columns = stan_peer.stan_data(code, [x.numpy() for x in arguments])
    stan = stanli.Model(mir=stanli.stan_to_mir(code), data=columns)
    sites = poutine.trace(model).get_trace(*arguments).nodes
    heights, gaps = [], []
    for _ in range(3):
        values = {site.rstrip("_"): near_zero(sites[site.rstrip("_")]) for site in declared}
        given = {site: values[site.rstrip("_")].squeeze() for site in declared}
        trace = poutine.trace(poutine.condition(model, values))
        # Stan adds this Jacobian, for a positive number and for a simplex alike.
        bounded = [site for site, kind in declared.items() if "lower" in kind or "simplex" in kind]
        jacobian = sum(float(given[site].log().sum()) for site in bounded)
        heights.append(float(trace.get_trace(*arguments).log_prob_sum()) + jacobian)
        point = stan.unconstrain({site: x.tolist() for site, x in given.items()})
        gaps.append(stan.log_prob_grad(point)[0] - heights[-1])
    assert np.ptp(gaps) < 1e-8 * np.abs(heights).max()


def test_gaps_find_a_planted_shift_and_a_planted_width():
    def chain(seed, shift=0.0, width=1.0):
        x = 5 * np.random.default_rng(seed).normal(size=(1000, 3))
        return draws.moments({"b": x[:, :2], "a": 5 * shift + width * x[:, 2]})

    reference = draws.pooled([chain(0), chain(1)])
    assert reference["mean error"].mean() == pytest.approx(5 / 2000**0.5, rel=0.2)
    right = draws.gaps(chain(2), reference)
    assert max(right["means, in errors"], right["sds, in errors"]) < 3
    shifted, narrow = draws.gaps(chain(2, shift=0.5), reference), draws.gaps(chain(2, width=0.7), reference)
    assert shifted["means, in sds"] == pytest.approx(0.5, abs=0.1)
    assert narrow["sds, in sds"] == pytest.approx(0.3, abs=0.1)
    assert min(shifted["means, in errors"], narrow["sds, in errors"]) > 8


def test_the_least_ess_counts_repeats_and_a_stuck_latent():
    x = np.random.default_rng(0).normal(size=1000)
    assert draws.least_bulk_ess({"a": x}) > 800
    assert draws.least_bulk_ess({"a": x, "b": x[:100].repeat(10)}) < 200
    assert draws.least_bulk_ess({"a": x, "b": np.ones(1000)}) == 0


@pytest.mark.parametrize("flaw", [{"seconds": None}, {"ess": 4}, {"log joint": -120}])
def test_a_peer_that_was_cut_off_or_stuck_or_in_a_minor_mode_is_no_reference(flaw):
    run = {"seconds": 10, "ess": 500, "log joint": -100, "sd of log joint": 2.5}
    assert large.sound({"one": run, "other": run | {"log joint": -101}}) == ["one", "other"]
    assert large.sound({"one": run, "other": run | flaw}) == ["one"]
