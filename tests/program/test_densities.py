"""The batched density is the model's own, also where a distribution is not what it seems."""

import math
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions.transforms import AffineTransform, ExpTransform, PowerTransform
from pyro.infer import reparam
from pyro.infer.autoguide import AutoDiagonalNormal
from torch import tensor

import pyro_amortize as pa
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read

Y = 0.7 + torch.arange(8.0).sin()
COUNTS = tensor([2.0, 1, 7, 8, 6, 3, 9])
Transformed = dist.TransformedDistribution


def prepared(model, *args):
    program = Program(model, pa.Arguments(*args))
    ((_, data),) = read(program, [args], many=False)
    return program, data


def mu(*shape):
    return pyro.sample("mu", dist.Normal(0.0, 2.0).expand(shape).to_event(len(shape)))


def observing(likelihood):
    return lambda y: pyro.sample("y", likelihood(mu()), obs=y)


def assert_plain(model, *args, centre=0.0):
    program, data = prepared(model, *args)
    z = centre + 0.1 * torch.randn(1, 3, data.layout.size)
    values, log_jacobians = program.constrain(data, z)
    for draw, found in enumerate((program.log_joint(data, z) - sum(log_jacobians.values()))[0]):
        conditioned = poutine.condition(model, {name: value[0, draw] for name, value in values.items()})
        with pyro.validation_enabled(False):
            assert abs(found - poutine.trace(conditioned).get_trace(*args).log_prob_sum()) < 1e-3
    return program


@pytest.mark.parametrize(
    "prior",
    [
        Transformed(dist.Exponential(1.0), AffineTransform(1.0, 1.0)),
        Transformed(dist.Gamma(2.0, 1.0), AffineTransform(1.0, tensor(-2.0))),
        Transformed(dist.Beta(2.0, 2.0), AffineTransform(1.0, -3.0)),
        Transformed(dist.Exponential(1.0), ExpTransform()),
        Transformed(dist.Uniform(0.0, 1.0), ExpTransform().inv),
        Transformed(dist.Pareto(2.0, 3.0), PowerTransform(tensor(-1.0))),
        dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Gamma(tensor([2.0, 5.0]), 1.0)),
        dist.VonMises(1.0, 0.5),
        dist.Multinomial(4, tensor([0.2, 0.3, 0.5])),
        dist.OneHotCategorical(tensor([0.2, 0.3, 0.5])),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_a_prior_has_mass_one_and_the_mean_of_its_draws(prior):
    program, data = prepared(lambda: pyro.factor("nothing", 0 * pyro.sample("x", prior).sum()))
    proposal = dist.Normal(0.0, 2.5)
    z = proposal.sample((1, 20_000, data.layout.size))
    weights = (program.log_joint(data, z) - proposal.log_prob(z).sum(-1))[0].exp() / z.shape[1]
    draws, values = prior.sample((20_000,)), program.constrain(data, z)[0]["x"][0]
    assert weights.sum() == pytest.approx(1, abs=0.04)
    assert torch.allclose(weights @ values.tanh(), draws.tanh().mean(0), atol=0.04)


def components(mean):
    return dist.Binomial(tensor([10.0, 12.0]), mean.sigmoid() * tensor([0.3, 1.0]))


def weighted_delta(y):
    mean = mu()
    pyro.sample("y", dist.Normal(pyro.sample("d", dist.Delta(2 * mean, log_density=-(mean**2))), 1.0), obs=y)


def residuals(y):
    pyro.sample("e", dist.MultivariateNormal(torch.zeros(8), torch.eye(8)), obs=y - mu())


def filled_in(x, y):
    pyro.sample("y", dist.Normal(torch.where(x.isnan(), mu(), x), 1.0), obs=y)


HOLED = torch.where(torch.arange(8) < 3, math.nan, Y)
MODELS = {
    "delta": (weighted_delta, Y),
    "residuals": (residuals, Y),
    "masked NaN": (observing(lambda m: dist.NanMaskedNormal(m, 1.0)), HOLED),
    "filled NaN": (filled_in, HOLED, Y),
    "mixture": (
        observing(lambda m: dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), components(m))),
        COUNTS,
    ),
    "HMM": (observing(lambda m: dist.DiscreteHMM(torch.zeros(2), torch.eye(2), components(m))), COUNTS),
    "no total": (observing(lambda m: dist.Multinomial(logits=m * torch.arange(7))), COUNTS),
    "any angle": (observing(lambda m: dist.VonMises(m, 2.0)), Y + 4),
    "tuples": (lambda y: pyro.sample("y", dist.Normal(mu(), 1.0), obs=tensor(y)), (0.5, 2.0, 1.0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_density_is_that_of_a_plain_trace(name):
    structure = assert_plain(*MODELS[name]).structure
    assert bool(structure.no_simulator) == (name in ("delta", "residuals", "HMM", "no total"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float64])
def test_data_are_cast_to_what_their_distribution_needs(dtype):
    flags, z = tensor([0.0, 1, 1]), torch.ones(1, 1, 1)
    for likelihood in (lambda m: dist.Bernoulli(logits=m), lambda m: dist.Categorical(logits=m * Y[:2])):
        (program, data), (clean, same) = (
            prepared(observing(likelihood), y) for y in (flags.to(dtype), flags)
        )
        assert program.log_joint(data, z).item() == pytest.approx(clean.log_joint(same, z).item())


def levels(y):
    pyro.sample("y", dist.Normal(mu(8), 1.0).to_event(1), obs=y)


def neutra():
    guide = AutoDiagonalNormal(levels)
    guide(Y)
    return reparam.NeuTraReparam(guide)


@pytest.mark.parametrize(
    "make",
    [reparam.HaarReparam, reparam.DiscreteCosineReparam, lambda: reparam.SplitReparam([3, 5], -1), neutra],
)
def test_a_reparameterised_site_is_deterministic_and_keeps_its_density(make):
    program = assert_plain(poutine.reparam(levels, {"mu": make()}), Y)
    assert program.example.layout.sites["mu"].kind == "deterministic" and program.structure.observed == ["y"]


def test_a_latent_total_is_a_bound_that_moves():
    def model(y):
        pyro.sample("y", dist.Binomial(pyro.sample("n", dist.Poisson(10.0)), 0.5), obs=y)

    program = assert_plain(model, COUNTS, centre=2.8)
    assert program.log_joint(program.example, torch.zeros(1, 1, 1)) == -math.inf


def test_a_bound_that_moves_only_far_out_is_followed():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("u", dist.Uniform(0.0, mu().clamp_min(20))), 1.0), obs=y)

    assert prepared(model, Y)[0].structure.dynamic_support == ["u"]


def test_a_value_that_overflows_has_no_density():
    def model(y):
        cuts = pyro.sample("cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
        pyro.sample("y", dist.OrderedLogistic(tensor(0.0), cuts), obs=y)

    program, data = prepared(model, tensor([0, 1, 2]))
    assert program.log_joint(data, tensor([[[0, 1.0], [0, 1e4]]])).isfinite().tolist() == [[True, False]]


def asserted(mean):
    assert not (mean > 5).any(), "too large"
    assert mean.isfinite() and mean > -50


def raised(mean):
    if mean.isnan() or mean > 5:
        raise ValueError("too large")


def validated(mean):
    dist.Normal(0.0, 5 - mean, validate_args=True)


def warned(mean):
    pyro.util.warn_if_nan(mean)
    pyro.util.warn_if_inf(mean)
    if mean > 100:
        warnings.warn("large", stacklevel=1)


def caught(mean):
    try:
        raised(mean)
    except ValueError:
        return


def either(mean):
    assert mean < 5 or mean > 5.5


@pytest.mark.parametrize(
    "check, is_batched, rejects",
    [
        (asserted, True, True),
        (raised, True, True),
        (validated, True, True),
        (warned, True, False),
        (caught, False, False),
        (either, False, False),
    ],
)
def test_a_check_in_the_model_costs_no_batching_and_still_rejects(check, is_batched, rejects):
    def model(y):
        mean = mu()
        check(mean)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    program, data = prepared(model, Y)
    assert (program.evaluation.method == program.simulation.method == "vmap") == is_batched
    density, z = JointDensity(program, data), tensor([[[0.5], [6.0]]])
    for _ in range(2):  # the second time it is traced
        log_p, gradient = density.value_and_grad(z)
        assert log_p.isfinite().tolist() == [[True, not rejects]]
        assert gradient[0, 0].item() == pytest.approx((Y - 0.5).sum().item() - 0.5 / 4, abs=1e-4)
        density.expect(100, 2)


@pytest.mark.parametrize("mistake", [{}.__getitem__, abs, open])
def test_a_mistake_on_one_branch_is_raised(mistake):
    def model(y):
        mean = mu()
        pyro.sample("y", dist.Normal(mean, 1.0 if mean < 20 else mistake("typo")), obs=y)

    program, data = prepared(model, Y)
    with pytest.raises((KeyError, TypeError, FileNotFoundError), match=r"typo|str"):
        program.log_joint(data, tensor([[[0.0], [30.0]]]))


@pytest.mark.parametrize("convert", [lambda mean: mean, lambda mean: tensor(mean.item())])
def test_a_data_set_on_which_the_model_raises_does_not_spoil_its_batch(convert):
    def model(x, y):
        mean = convert(mu())
        inverse = torch.linalg.inv((mean * x - 20).reshape(1, 1))  # singular at mean = 20 / x
        pyro.sample("y", dist.Normal(mean + 0 * inverse[0], 1.0), obs=y)

    sets = [(tensor(x), Y) for x in (1.0, 2.0, 0.5)]
    program = Program(model, pa.Arguments(*sets[0]))
    ((_, data),) = read(program, sets, many=True)
    assert program.log_joint(data, torch.full((3, 2, 1), 10.0)).isfinite().all(1).tolist() == [
        True,
        False,
        True,
    ]


@pytest.mark.skipif(not hasattr(torch.func, "debug_unwrap"), reason="needs torch 2.7")
def test_chunks_count_what_a_draw_makes_and_not_only_its_sites():
    sizes = []

    def model(x, y):
        hidden = (mu() * x).tanh()
        sizes.append(len(torch.func.debug_unwrap(hidden).flatten()))
        pyro.sample("y", dist.Normal(hidden.mean(-1), 1.0), obs=y)

    program, data = prepared(model, torch.randn(8, 2000), Y)
    program.log_joint(data, torch.randn(1, 2500, 1))
    assert max(sizes) <= 2**23 and data.elements > 16_000
