import pytest
import torch
from pyro import poutine

from examples.benchmarks.sbibm_tasks import EXACT_SAMPLERS, TASK_NAMES, load_task
from tests.helpers import assert_near


def observed_distribution(task, theta):
    return poutine.trace(poutine.condition(task.model, {"theta": theta})).get_trace().nodes["x"]["fn"]


def distance_ranks(task, parameters):
    """For each observation, the share of simulations that lie further from their median than it does."""
    ranks = []
    for theta, observation in zip(parameters, task.observations, strict=True):
        draws = observed_distribution(task, theta).sample((1000,))
        assert draws.shape[1:] == observation.shape
        values = torch.cat([observation[None], draws]).flatten(1)
        if task.name == "slcp_distractors":
            values = values[:, [22, 33, 23, 67, 42, 21, 16, 90]]
        distances = ((values - values.median(0).values) / (values.std(0) + 1e-3)).square().sum(1)
        ranks.append((distances[1:] >= distances[0]).float().mean())
    return torch.stack(ranks)


@pytest.mark.parametrize("name", TASK_NAMES)
def test_observations_are_plausible_under_their_own_parameters_only(name, reference_data):
    task = load_task(name, reference_data / "sbibm")
    ranks = distance_ranks(task, task.true_parameters)
    assert ranks.min() > 0.001
    assert 0.1 < ranks.mean() < 0.9
    assert distance_ranks(task, task.true_parameters.roll(1, 0)).min() <= 0.001


@pytest.mark.parametrize("name", ["gaussian_mixture", "two_moons", "slcp_distractors", "bernoulli_glm"])
def test_nuisance_noise_differs_between_rows_under_vmap(name, reference_data):
    task = load_task(name, reference_data / "sbibm")
    simulate = observed_distribution(task, task.true_parameters[0]).simulate
    draws = torch.func.vmap(simulate, randomness="different")(task.true_parameters[0].expand(50, -1))
    assert draws.shape == (50, *task.observations.shape[1:])
    assert len(draws.unique(dim=0)) == 50


@pytest.mark.parametrize("name", EXACT_SAMPLERS)
def test_the_exact_samplers_agree_with_the_published_draws(name, reference_data):
    task = load_task(name, reference_data / "sbibm")
    draws, reference = EXACT_SAMPLERS[name](task.observations[2], 10_000), task.reference[2]
    for turn in (torch.eye(2), torch.tensor([[1.0, 1.0], [1.0, -1.0]])):
        assert_near(draws @ turn, (reference @ turn).mean(0), (reference @ turn).std(0), 0.05, 0.05)


def test_an_unknown_task_lists_the_known_ones(tmp_path):
    with pytest.raises(ValueError, match="two_moons"):
        load_task("three_moons", tmp_path)
