"""One contract for every estimator."""

import dataclasses
import functools
import json
import math

import pytest
import torch

from pyro_amortize.errors import PosteriorWarning
from pyro_amortize.nn.estimators import ConsistencyOptions, FlowMatchingOptions, FlowOptions, ScoreOptions
from pyro_amortize.nn.estimators.base import standard_normal_log_prob
from tests.helpers import RNG, built

WITH_DENSITY = [FlowOptions, ScoreOptions, FlowMatchingOptions]
FAMILIES = [*WITH_DENSITY, ConsistencyOptions]
# The context says which colour of the board holds the mass.
COLOURS = torch.eye(2)


def checkerboard(colour):
    """Uniform on the 8 unit squares of one colour in [-2, 2]²."""
    column = torch.randint(4, colour.shape)
    row = 2 * torch.randint(2, colour.shape) + (column + colour) % 2
    return torch.stack([column, row], -1) - 2 + torch.rand(*colour.shape, 2)


def on_board(z):
    """Which of z (colour, n, 2) lie on their own colour."""
    return (z.abs() < 2).all(-1) & (z.floor().sum(-1) % 2 == torch.arange(2)[:, None])


@functools.cache
def trained(family):
    torch.manual_seed(0)
    estimator = built(family(), 2, 2, 10_000)
    settings = estimator.settings
    for phase, share in enumerate(settings.phases):
        estimator.begin_phase(phase)
        steps = round(250 * (1 if family is FlowOptions else 2) * settings.effort * share)
        optimiser = torch.optim.AdamW(estimator.parameters(), 8e-3, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for step in range(steps):
            colour = torch.randint(2, (256,))
            optimiser.zero_grad()
            estimator.loss(
                RNG, checkerboard(colour)[:, None], COLOURS[colour], step / steps
            ).mean().backward()
            optimiser.step()
            schedule.step()
    return estimator.eval().requires_grad_(False)


def perturbed(options, features):
    estimator = built(options, features, 2).requires_grad_(False)
    for parameter in estimator.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return estimator


@pytest.mark.parametrize("family", FAMILIES)
class TestEveryEstimator:
    def test_learns_a_checkerboard(self, family):
        z = trained(family).sample(RNG, COLOURS, 2000)
        # A normal distribution puts 46% on the board.
        assert on_board(z).float().mean() > 0.75
        assert on_board(z.flip(0)).float().mean() < 0.25
        for draws, kept in zip(z, on_board(z), strict=True):
            counts = draws[kept].floor().unique(dim=0, return_counts=True)[1]
            assert len(counts) == 8
            assert (counts / counts.sum() - 1 / 8).abs().max() < 0.05

    @pytest.mark.parametrize("features", [1, 3])
    def test_starts_as_a_standard_normal(self, family, features):
        estimator = built(family(), features, 2).requires_grad_(False)
        z = estimator.sample(RNG, COLOURS, 1500)
        assert z.shape == (2, 1500, features)
        assert z.mean(1).abs().max() < 0.1
        assert (z.std(1) - 1).abs().max() < 0.07

    def test_validation_ignores_progress_and_sees_wrong_contexts(self, family):
        estimator, z = trained(family), checkerboard(torch.arange(2)[:, None].expand(2, 500))

        def score(context, progress):
            torch.manual_seed(1)
            return estimator.loss(RNG, z, context, progress)

        assert score(COLOURS, 0.0).shape == (2,)
        assert torch.equal(score(COLOURS, 0.0), score(COLOURS, 1.0))
        if estimator.has_density:
            assert (score(COLOURS, 0.0) < score(COLOURS.flip(0), 0.0)).all()

    def test_options_and_state_restore_it(self, family):
        options = family(**json.loads(json.dumps(dataclasses.asdict(family()))))
        restored = built(options, 2, 2, 10_000)
        restored.load_state_dict(trained(family).state_dict())
        draws = []
        for estimator in restored, trained(family):
            torch.manual_seed(1)
            draws.append(estimator.sample(RNG, COLOURS, 10))
        torch.testing.assert_close(*draws)

    def test_stays_float32_and_has_finite_gradients_at_extreme_values(self, family):
        z = torch.tensor([[[50.0, -50.0, 0.0]], [[5.0, -5.0, 1e-8]]])
        torch.set_default_dtype(torch.float64)
        try:
            estimator = perturbed(family(), 3).requires_grad_(True)
            for phase in range(len(estimator.settings.phases)):
                estimator.begin_phase(phase)
                loss = estimator.loss(RNG, z, COLOURS, 0.5)
                loss.sum().backward()
                assert loss.dtype == estimator.sample(RNG, COLOURS, 2).dtype == torch.float32
                gradients = [p.grad for p in estimator.parameters() if p.grad is not None]
                assert gradients
                assert all(gradient.isfinite().all() for gradient in gradients)
        finally:
            torch.set_default_dtype(torch.float32)

    def test_ends_on_a_nan_context(self, family):
        assert trained(family).sample(RNG, COLOURS * math.nan, 2).isnan().all()


@pytest.mark.parametrize("family", WITH_DENSITY)
class TestEveryDensity:
    def test_weights_measure_the_boards_area(self, family):
        noise = torch.randn(2, 2000, 2)
        z, log_det = trained(family).push(noise, COLOURS)
        weights = on_board(z) * (log_det - standard_normal_log_prob(noise)).exp()
        assert weights.mean().item() == pytest.approx(8, rel=0.05)

    def test_log_prob_agrees_with_push_far_out(self, family):
        noise = torch.randn(2, 40, 2) * torch.logspace(0, 2, 40)[:, None]
        z, log_det = trained(family).push(noise, COLOURS)
        expected = standard_normal_log_prob(noise) - log_det
        torch.testing.assert_close(trained(family).log_prob(z, COLOURS), expected, atol=0.01, rtol=1e-3)

    @pytest.mark.parametrize("features", [1, 5])
    def test_log_det_is_that_of_the_computed_map(self, family, features):
        estimator, noise = perturbed(family(), features), torch.randn(1, 1, features)
        jacobian = torch.autograd.functional.jacobian(lambda x: estimator.push(x, COLOURS[:1], 3)[0], noise)
        expected = jacobian.view(features, features).logdet()
        assert expected.abs() > 1e-3
        torch.testing.assert_close(
            estimator.push(noise, COLOURS[:1], 3)[1][0, 0], expected, atol=1e-4, rtol=0
        )

    def test_sample_is_push_of_normal_noise(self, family):
        estimator = trained(family)
        torch.manual_seed(1)
        z = estimator.sample(RNG, COLOURS, 10)
        torch.manual_seed(1)
        torch.testing.assert_close(z, estimator.push(torch.randn(2, 10, 2), COLOURS)[0])


@pytest.mark.parametrize("family", [ScoreOptions, FlowMatchingOptions])
def test_a_solver_that_folds_space_warns(family):
    estimator = perturbed(family(solver="euler"), 1)
    estimator.velocity = lambda x, time, condition: 3 * x.sin()
    with pytest.warns(PosteriorWarning, match="more solver steps"):
        estimator.push(torch.randn(2, 100, 1), COLOURS, 1)
    with pytest.warns(PosteriorWarning, match="more solver steps"):
        estimator.log_prob(torch.randn(2, 100, 1), COLOURS, 1)


def test_consistency_has_no_density_and_counts_its_calls():
    estimator, calls = trained(ConsistencyOptions), []
    assert not estimator.has_density
    for method in estimator.push, estimator.log_prob:
        with pytest.raises(NotImplementedError, match="no density"):
            method(torch.zeros(2, 1, 2), COLOURS)
    with estimator.student.register_forward_hook(lambda *_: calls.append(1)):
        for steps in 1, 2, 3, 4:
            calls.clear()
            estimator.sample(RNG, COLOURS, 5, steps)
            assert len(calls) == steps
    with pytest.raises(ValueError, match="1, 2, 3 or 4"):
        estimator.sample(RNG, COLOURS, 5, 5)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (FlowOptions, {"bins": 1}, "at least 2"),
        (FlowOptions, {"width": 2.5}, "width"),
        (FlowOptions, {"spline_layers": 0, "affine_layers": 0}, "needs a layer"),
        (ScoreOptions, {"schedule": "sine"}, "'cosine', 'linear'"),
        (ScoreOptions, {"target": "x"}, "'v', 'noise', 'edm'"),
        (ScoreOptions, {"solver": "heun"}, "'sde'"),
        (FlowMatchingOptions, {"solver": "sde"}, "'euler', 'midpoint', 'rk4'"),
        (FlowMatchingOptions, {"steps": 0}, "steps"),
        (ConsistencyOptions, {"steps": 5}, "1, 2, 3 or 4"),
    ],
)
def test_bad_options_fail_in_the_constructor(family, options, message):
    with pytest.raises(ValueError, match=message):
        family(**options)
