"""The ladder with no guide, on models that defeat plain NUTS."""

import math
import re
from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.budget import Budget
from pyro_amortize.density.geometry import ProbedDensity
from pyro_amortize.program.float64 import Float64Program, widened
from pyro_amortize.program.program import Program
from pyro_amortize.run.audit import audit
from pyro_amortize.run.reasons import explain_failures
from pyro_amortize.samplers import adaptation, centring
from pyro_amortize.samplers.adaptation import Chains
from pyro_amortize.samplers.chains import _History, _is_lost
from pyro_amortize.samplers.kernels import HMC
from pyro_amortize.samplers.labels import Ordering
from pyro_amortize.samplers.ladder import run_ladder
from pyro_amortize.samplers.markov import RunChains
from pyro_amortize.samplers.result import Result
from pyro_amortize.samplers.scouts import Scouts
from pyro_amortize.samplers.starts import is_deep_in_funnel
from pyro_amortize.samplers.target import StoppedError, Target
from pyro_amortize.samplers.warmup import WARMUP_STEPS, reach_typical_set, warm_up
from pyro_amortize.samplers.weighing import WeighHierarchy, WeighModes
from tests.helpers import RNG
from tests.toys import assert_right, codes


class AlwaysHMC(RunChains):
    def applies(self, job, last):
        return True


class OnlyScouts(WeighModes):
    def __call__(self, job, last):
        return job.scouts().as_result(job.num_draws)


HMC_ALONE = [AlwaysHMC(uses_gradient=True)]


def density(model, *arguments):
    program = Program(model, pa.Arguments(*arguments))
    return ProbedDensity(program, program.example)


def moments(log_density, grid):
    weights = log_density.softmax(0)
    mean = weights @ grid
    return mean, (weights @ (grid - mean) ** 2).sqrt()


def test_each_coordinate_learns_its_own_centring():
    """As written, the first scale has a funnel. Non-centred, the second has a ridge."""
    noise = torch.tensor([[1.0], [0.001]])

    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(torch.zeros(2, 1), 2.0).to_event(2))
        effect = pyro.sample("effect", dist.Normal(torch.zeros(2, 12), scale).to_event(2))
        pyro.sample("y", dist.Normal(effect, noise).to_event(2), obs=y)

    y, grid = torch.randn(2, 12), torch.linspace(-10, 5, 3000)[:, None]
    marginal = (
        dist.Normal(0, (noise**2 + (2 * grid[..., None]).exp()).sqrt()).log_prob(y).sum(2) - grid**2 / 8
    )
    mean, sd = torch.tensor([moments(own, grid[:, 0]) for own in marginal.T]).T
    result = run_ladder(RNG, density(model, y), None, None, 2000, samplers=HMC_ALONE)
    assert result.passed.all()
    assert result.work < 2
    assert_right(result.draws[..., :2], mean, sd, sd_error=0.1)


@pytest.mark.parametrize("stage", [WeighModes(), *HMC_ALONE], ids=["search", "chains"])
def test_a_plateau_of_rounding_far_in_the_prior_is_no_mode(stage):
    def model(y):
        size = pyro.sample("size", dist.LogNormal(0.0, 30.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.BetaBinomial(size, size, 400), obs=y)

    target = density(model, dist.BetaBinomial(5.0, 5.0, 400).sample((30,)))
    grid = torch.linspace(-1, 5, 500)
    heights = target(grid[None, :, None])[0]
    assert target(torch.tensor([[[46.0]]])) > heights.max() + 100
    result = run_ladder(RNG, target, None, None, 1000, samplers=[stage])
    assert result.passed.all()
    assert_right(result.draws, *moments(heights, grid))


def test_chains_do_not_start_where_the_search_ends_in_the_noisy_neck_of_a_funnel():
    """Efron and Morris's (1975) batting averages. The joint density rises with the size without end."""
    hits = torch.tensor([18.0, 17, 16, 15, 14, 14, 13, 12, 11, 11, 10, 10, 10, 10, 10, 9, 8, 7])

    def model(y):
        size = pyro.sample("size", dist.Pareto(1.0, 1.5))
        with pyro.plate("players", len(y)):
            pyro.sample("y", dist.Binomial(45, pyro.sample("p", dist.Beta(size / 4, 3 * size / 4))), obs=y)

    grid = torch.linspace(0, 20, 500, dtype=torch.float64)
    size = 1 + grid.exp()[:, None]
    marginal = dist.BetaBinomial(size / 4, 3 * size / 4, 45).log_prob(hits.double()).sum(1)
    result = run_ladder(RNG, density(model, hits), None, None, 4000)
    assert result.passed.all()
    assert_right(result.draws[..., :1], *moments(marginal - 2.5 * size.log()[:, 0] + grid, grid))


def test_a_poisson_regression_on_incomes_finds_the_few_points_that_do_not_overflow():
    income = 5e4 + 2e4 * torch.randn(200, 4)

    def model(y):
        slope = pyro.sample("slope", dist.Normal(torch.zeros(4), 100.0).to_event(1))
        pyro.sample("y", dist.Poisson((income @ slope).exp()).to_event(1), obs=y)

    rate = (income.double().sum(1) * 1e-5).exp()
    result = run_ladder(RNG, density(model, rate.float().round()), None, None, 1000)
    assert result.passed.all()
    assert_right(result.draws, 1e-5, (income.T * rate @ income.double()).inverse().diag().sqrt(), 0.4)


def mixture(y, prior_loc):
    weight = pyro.sample("weight", dist.Dirichlet(torch.ones(4)))
    centre = pyro.sample("centre", dist.Normal(prior_loc, 10.0).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(weight), dist.Normal(centre, 1.0)), obs=y)


COUNTS, CENTRES = torch.tensor([5, 10, 15, 20]), torch.tensor([-15.0, -5, 5, 15])
CLUSTERS = CENTRES.repeat_interleave(COUNTS)


def test_all_24_labellings_of_a_mixture_are_weighed_rightly():
    target = density(mixture, CLUSTERS, torch.zeros(4))
    result = run_ladder(RNG, target, None, None, 4000)
    assert result.passed.all()
    values = target.program.complete(target.data, result.draws)
    centre, order = values["centre"].sort(2)
    shares = order[0].unique(dim=0, return_counts=True)[1] / 4000
    assert len(shares) == 24 and (24 * shares - 1).abs().max() < 0.3
    assert_right(centre, CENTRES * COUNTS / (COUNTS + 0.01), (COUNTS + 0.01) ** -0.5)
    weight = dist.Dirichlet(COUNTS + 1.0)
    assert_right(values["weight"].gather(2, order), weight.mean, weight.stddev)

    centres = dist.Normal(0, (100 + 1 / COUNTS).sqrt()).log_prob(CENTRES)
    clusters = centres - (COUNTS - 1) / 2 * math.log(2 * math.pi) - COUNTS.log() / 2 + (COUNTS + 1).lgamma()
    log_evidence = clusters.sum() + math.log(24 * 6) - math.lgamma(54)
    assert abs(result.diagnostics["log_evidence"] - log_evidence) < 0.05


def test_labels_that_are_not_exchangeable_are_neither_found_nor_believed():
    symmetric, tilted = (density(mixture, CLUSTERS, loc) for loc in (torch.zeros(4), CENTRES))
    assert tilted.geometry.labels is None
    wrong = replace(symmetric.geometry.labels, program=tilted.program, data=tilted.data)
    ordering = Ordering.at(RNG, wrong, torch.randn(1, 7), torch.ones(1, 7))
    assert codes(ordering.shuffled(RNG, Result.of(tilted.dispersed(RNG, 100), "hmc", "none"))) == {"labels"}


def test_exchangeable_coordinates_lose_no_mode():
    """Swapping them maps each of two modes to itself, and the other two to each other."""

    def model(y):
        x = pyro.sample("x", dist.Normal(torch.full((2,), 0.2), 2.0).to_event(1))
        pyro.sample("y", dist.Normal(x.square(), 0.3).to_event(1), obs=y)

    result = run_ladder(RNG, density(model, torch.full((2,), 9.0)), None, None, 4000)
    assert result.passed.all()
    each = torch.tensor(0.3).sigmoid()
    shares = (result.draws[0] > 0).sum(1).bincount() / 4000
    torch.testing.assert_close(
        shares, torch.stack([(1 - each) ** 2, 2 * each * (1 - each), each**2]), atol=0.04, rtol=0
    )


def test_a_continuous_change_point_gets_its_exact_posterior():
    counts, days = torch.poisson(torch.where(torch.arange(60) < 25, 8.0, 5.0)), torch.arange(1.0, 61)

    def model(y):
        rates = pyro.sample("rates", dist.Exponential(torch.full((2,), 0.2)).to_event(1))
        is_before = days - 1 < pyro.sample("day", dist.Uniform(0.0, 60.0))
        pyro.sample("y", dist.Poisson(torch.where(is_before, rates[0], rates[1])).to_event(1), obs=y)

    parts = (counts.cumsum(0), days), (counts.sum() - counts.cumsum(0), 60 - days)
    exact = sum((1 + total).lgamma() - (1 + total) * (length + 0.2).log() for total, length in parts).softmax(
        0
    )
    target = density(model, counts)
    result = run_ladder(RNG, target, None, None, 2000)
    assert result.passed.all()
    found = target.program.complete(target.data, result.draws)["day"][0].long().bincount(minlength=60) / 2000
    assert (found.cumsum(0) - exact.cumsum(0)).abs().max() < 0.06


def test_a_nested_laplace_fit_answers_a_funnel_with_no_guide():
    def model(y):
        tau = pyro.sample("tau", dist.LogNormal(0.0, 2.0))
        with pyro.plate("groups", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(0.0, tau)), 1.0), obs=y)

    y, grid = 1.2 * torch.randn(20), torch.linspace(-10, 10, 4001)
    heights = dist.Normal(0, (1 + (2 * grid[:, None]).exp()).sqrt()).log_prob(y).sum(1) - grid**2 / 8
    result = run_ladder(RNG, density(model, y), None, None, 1000, samplers=[OnlyScouts(), WeighHierarchy()])
    assert result.passed.all()
    assert_right(result.draws[..., :1], *moments(heights, grid))
    log_evidence = heights.logsumexp(0) + math.log(0.005 / math.sqrt(8 * math.pi))
    assert abs(result.diagnostics["log_evidence"] - log_evidence) < 0.1


def test_the_search_goes_on_until_it_has_all_the_aliases_of_a_frequency():
    """Whole times cannot tell f from f + 1 or 1 - f: four equal peaks among hundreds of low ones."""
    t = torch.randperm(100)[:30].float()

    def model(y):
        frequency = pyro.sample("frequency", dist.Uniform(0.0, 2.0))
        pyro.sample("y", dist.Normal((2 * math.pi * frequency * t).cos(), 0.5).to_event(1), obs=y)

    target = density(model, (2 * math.pi * 0.3 * t).cos()).select(torch.zeros(30, dtype=torch.long))
    result = run_ladder(RNG, target, None, None, 1000)
    assert result.passed.all()
    peaks = (2 * target.program.complete(target.data, result.draws)["frequency"]).long()
    assert (torch.nn.functional.one_hot(peaks, 4).float().mean(1) - 0.25).abs().max() < 0.08


def improper():
    terms = pyro.sample("terms", dist.Normal(torch.zeros(2), 1.0).to_event(1).mask(False))
    pyro.sample("y", dist.Normal(terms.sum(), pyro.sample("s", dist.LogNormal(0.0, 0.1))), obs=torch.ones(()))


def mirrored():
    pyro.sample("calm", dist.Normal(0.0, 1.0))
    root = pyro.sample("root", dist.Normal(torch.linspace(-0.1, 0.1, 6), 3.0).to_event(1))
    pyro.sample("y", dist.Normal(root**2, 0.5).to_event(1), obs=torch.full((6,), 9.0))


def cliff():
    pyro.sample("calm", dist.Normal(0.0, 1.0))
    pyro.factor("wall", -1e20 * (pyro.sample("edge", dist.Normal(0.0, 1.0)) - 2.4).relu() ** 2)


def binomial_after_all():
    size = pyro.sample("size", dist.Pareto(1.0, 0.3))
    pyro.sample("y", dist.BetaBinomial(size, size, 100).expand([20]).to_event(1), obs=torch.full((20,), 50.0))


@pytest.mark.parametrize(
    ("model", "work", "words"),
    [
        (improper, 20, r"^The draws drift without bound, at 'terms'\..* proper priors"),
        (mirrored, 20, r"^There are more than 7 separate modes.* Constrain"),
        (cliff, 1, r"transitions diverged.*, at 'edge'\..* target_accept_prob"),
    ],
    ids=["improper", "mirrored", "cliff"],
)
def test_a_failure_names_the_test_the_sites_and_a_remedy_that_fits(model, work, words):
    target = density(model)
    result = run_ladder(RNG, target, None, None, 1000, budget=Budget(work), samplers=HMC_ALONE)
    assert re.search(words, explain_failures(result, target.data.layout)[0])


def stuck_far_out(target):
    result = Result.of(torch.full((1, 100, 1), 34.264, dtype=target.data.layout.dtype), "hmc", "none")
    result.require(False, "r_hat", 70.0, 1.01)
    return result


def test_chains_stop_where_rounding_swamps_a_tail():
    target = density(binomial_after_all)
    result, chains = stuck_far_out(target), Chains.start(HMC(), Target.of(RNG, target), torch.zeros(1, 8, 1))
    ones = torch.ones(1, 1)
    assert _is_lost(result, chains, ones, _History(ones, ones[0], ones[0], ones[0], retunings=1)).all()
    assert re.search(
        "^Rounding in float32 swamps.* lighter tails", explain_failures(result, target.data.layout)[0]
    )


def test_draws_that_rounding_holds_still_are_not_blamed_on_the_models_state():
    twin = Float64Program(density(binomial_after_all).program)
    target = ProbedDensity(twin, widened(twin.example), compile=True)
    found = audit(target, stuck_far_out(target))
    assert found.failures[0].code == "rounding" and not found.differs.any()


def counts(y):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 1.0)), pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.Poisson(pyro.sample("own", dist.Normal(mu, tau)).exp()), obs=y)


def test_chains_leave_the_part_of_a_funnel_where_rounding_makes_all_groups_equal():
    target = density(counts, torch.poisson((1 + 0.5 * torch.randn(100)).exp()))
    z = torch.cat([torch.tensor([1.0, -0.7]).expand(1, 32, 2), 1 + 0.5 * torch.randn(1, 32, 100)], 2)
    z[:, ::5, 1], z[:, ::5, 2:] = -22.0, 1.0
    target = Target.of(RNG, target)
    assert is_deep_in_funnel(target, z)[0].nonzero().flatten().tolist() == list(range(0, 32, 5))
    chains = reach_typical_set(Chains.start(HMC(), target, z), 64)[0]
    assert chains.original(chains.state.z)[..., 1].min() > -3 and chains.step_size.median() > 0.05


@pytest.mark.parametrize(("limit", "is_centred"), [({}, False), ({"max_energy_ratio": math.inf}, True)])
def test_a_walk_that_the_data_fix_only_in_outline_stays_non_centred(monkeypatch, limit, is_centred):
    def model(y):
        step = pyro.sample("step", dist.HalfNormal(0.2))
        noise = pyro.sample("noise", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(step * noise.cumsum(-1), 1.0).to_event(1), obs=y)

    found = []
    monkeypatch.setattr(
        adaptation, "best_rescaling", lambda *x: found.append(centring.best_rescaling(*x, **limit))
    )
    torch.manual_seed(0)
    y = (0.1 * torch.randn(1000) + 0.02).cumsum(0) + torch.randn(1000)
    joint = density(model, y)
    scouts = Scouts.sent(HMC(), Target.of(RNG, joint), None, WARMUP_STEPS)
    warm_up(scouts.chains, WARMUP_STEPS)
    assert found and any(found) == is_centred


def test_when_time_runs_out_the_scouts_say_how_far_apart_they_are():
    class Stopped(WeighModes):
        def __call__(self, job, last):
            job.scouts()
            job.target.meter.stopped = "budget"
            raise StoppedError

    target = density(mirrored)
    result = run_ladder(RNG, target, None, None, 1000, samplers=[Stopped()])
    assert explain_failures(result, target.data.layout)[0].startswith("The chains did not mix")
    assert result.diagnostics["r_hat"] > 5 and abs(result.draws[..., 1:].abs().mean() - 3) < 0.1
