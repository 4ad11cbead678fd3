"""Ragged data in one batch have the densities that they have alone."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from pyro_amortize.arguments import Arguments
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.padding import read_padded
from pyro_amortize.errors import DataError
from pyro_amortize.program.program import Program
from pyro_amortize.program.reading import read
from tests.density.test_tracing import (
    indexed,
    kernel_of,
    learning,
    masked_and_bounded,
    normal,
    observe,
    regression,
)
from tests.helpers import assert_near, exact_slope, fitted, line

LENGTHS = [7, 12, 3, 9, 7, 1]


def ragged():
    return [(torch.randn(rows), torch.randn(rows)) for rows in LENGTHS]


def assert_as_alone(model, datasets, spread=1.0):
    """Returns the number of batches."""
    program = Program(model, Arguments(*datasets[0]))
    batches = read_padded(program, datasets, many=True)
    assert sorted(torch.cat([positions for positions, _ in batches]).tolist()) == list(range(len(datasets)))
    for positions, data in batches:
        z, density = spread * torch.randn(len(data), 3, data.layout.size), JointDensity(program, data)
        eager = density(z)
        if data.padding:
            density.expect(100, 1)
            assert kernel_of(density)
        traced = density.value_and_grad(z)[0]
        for rows, part in data.unpadded():
            for row, at in enumerate(range(len(data))[rows]):
                ((_, alone),) = read(program, [datasets[positions[at]]], many=False)
                expected = program.log_joint(alone, z[at, None])[0]
                for found in (eager[at], traced[at], program.log_joint(part, z[rows])[row]):
                    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, check_dtype=False)
                assert part.layout.key == alone.layout.key
                assert all(torch.equal(part.observed[n][row], y[0]) for n, y in alone.observed.items())
    return len(batches)


@pytest.mark.parametrize("model", [regression, indexed, learning, masked_and_bounded])
def test_ragged_data_share_a_batch(model):
    assert assert_as_alone(model, ragged()) == 1


@pytest.mark.parametrize(
    "loc",
    [
        lambda x: x - x.mean(),
        lambda x: x / len(x),
        lambda x: x + (len(x) == 9),
        lambda x: x.flip(0),
        lambda x: x + torch.zeros(12)[: len(x)] + torch.ones(1 if len(x) < 12 else 12).sum(),
    ],
)
def test_a_model_that_reads_the_length_or_a_statistic_is_not_padded(loc):
    assert assert_as_alone(lambda x, y: observe(normal("a") * loc(x), y), ragged()) == len(set(LENGTHS))


def test_a_statistic_that_padding_changes_in_only_one_data_set_is_noticed():
    datasets = [
        ((torch.arange(rows) == at).float(), torch.randn(rows)) for rows in (5, 9) for at in (0, 4, 1)
    ]
    assert assert_as_alone(lambda x, y: observe(normal("a") + x.sum(), y), datasets) == 2


def test_a_series_that_overflows_past_its_end_keeps_its_density():
    def growth(y):
        observe((0.5 * normal("rate") * torch.arange(len(y))).exp(), y)

    assert assert_as_alone(growth, [(torch.randn(rows),) for rows in (5, 3, 4, 200)], spread=2.0) == 1


def test_counts_and_scalar_arguments_are_data():
    def model(rows, scale, trials, y):
        p = normal("a")
        with pyro.plate("rows", rows):
            pyro.sample("y", dist.Binomial(trials, logits=scale * p), obs=y)

    datasets = [(n, 0.3 * n, 5 + n, torch.randint(5, (n,)).float()) for n in LENGTHS]
    assert assert_as_alone(model, datasets) == 1
    assert assert_as_alone(model, [(7, *rest, datasets[0][3]) for _, *rest, _ in datasets]) == 1


def test_frames_with_their_own_index_and_other_columns():
    def model(frame):
        observe(normal("a") * torch.tensor(frame.x.to_numpy()), torch.tensor(frame["y"].values))

    subject = np.repeat(list("abcdef"), LENGTHS)
    x, y = np.random.default_rng(0).normal(size=(2, len(subject)))
    table = pd.DataFrame({"subject": subject, "trial": range(len(x)), "x": x, "y": y})
    assert assert_as_alone(model, [(frame,) for _, frame in table.groupby("subject")]) == 1


def test_very_different_lengths_get_batches_of_their_own():
    datasets = [(torch.randn(rows), torch.randn(rows)) for rows in [*range(4, 14), 3000, 3001]]
    batches = read_padded(Program(regression, Arguments(*datasets[0])), datasets, many=True)
    assert [data.observed["y"].shape for _, data in batches] == [(10, 13), (2, 3072)]


def test_bad_data_sets_are_reported_as_they_were_given():
    datasets = ragged()
    datasets[2][1][0] = torch.nan
    datasets[3] = datasets[3][0], datasets[3][1][:-1]
    program, errors = Program(regression, Arguments(*datasets[0])), {}
    ((positions, _),) = read_padded(program, datasets, True, errors.__setitem__)
    assert sorted(positions.tolist()) == [0, 1, 4, 5]
    assert "NaN" in str(errors[2])
    assert "'x' has 9" in str(errors[3])
    with pytest.raises(DataError, match="Data set 3"):
        read_padded(program, datasets, many=True)


def test_a_guide_reads_padded_data_as_it_reads_them_alone():
    datasets = ragged()
    guide = fitted(line, *datasets[0], sizes={"rows": (3, 10)})
    mcmc, alone = (pa.Amortized(guide, 2000, seed=0, disable_progbar=True) for _ in range(2))
    mcmc.run_many(datasets)
    checks = mcmc.diagnostics()
    assert list(checks["in_range"]) == [3 <= rows <= 10 for rows in LENGTHS]
    for index, (x, y) in enumerate(datasets):
        assert_near(mcmc.get_samples()["slope"][:, index], *exact_slope(x, y))
        assert np.array_equal(mcmc[index].to_arviz().observed_data["y"], y)
        alone.run(x, y)
        assert alone.diagnostics()["outlier_p"] == pytest.approx(checks["outlier_p"][index], abs=0.005)
