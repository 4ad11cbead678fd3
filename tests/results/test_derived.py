"""Deterministic sites in tables."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_amortize as pa
from tests.helpers import exact_slope, ran


def dosed(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    pyro.deterministic("at_doses", slope * torch.tensor([2.0, -3.0]))
    fitted = pyro.deterministic("fitted", slope * x)
    with pyro.plate("rows", len(x)):
        pyro.deterministic("residual", y - fitted, event_dim=0)
        pyro.sample("y", dist.Normal(fitted, 1.0), obs=y)


@pytest.mark.parametrize("kept", ["draws", "table", "store"])
def test_the_table_has_contrasts_and_no_fitted_values(kept, tmp_path):
    datasets = [(torch.linspace(1, 2, size), torch.randn(size)) for size in (2, 5, 1)]
    many = pa.Amortized(dosed, 2000, seed=0, disable_progbar=True)
    many.run_many(datasets, keep_draws=kept != "table", store=tmp_path / "s" if kept == "store" else None)
    for index, data in enumerate(datasets):
        table, (mean, sd) = many.table().loc[index], map(float, exact_slope(*data))
        assert table.index.tolist() == ["slope", "at_doses[0]", "at_doses[1]"]
        assert table["mean"].tolist() == pytest.approx([mean, 2 * mean, -3 * mean], abs=0.3 * sd)
        assert table["sd"].tolist() == pytest.approx([sd, 2 * sd, 3 * sd], rel=0.1)


def test_a_group_s_own_value_is_tabled_and_a_point_s_is_not():
    def model(y):
        with pyro.plate("groups", 2):
            effect = pyro.deterministic("effect", 2 * pyro.sample("raw", dist.Normal(0.0, 1.0)), event_dim=0)
            for i in pyro.plate("trials", len(y)):
                mean = pyro.deterministic(f"mean_{i}", effect + i, event_dim=0)
                pyro.sample(f"y_{i}", dist.Normal(mean, 1.0), obs=y[i])

    mcmc = ran(model, torch.ones(3, 2), num_samples=50)
    means = mcmc.table()["mean"]
    assert means.index.tolist() == ["raw[0]", "raw[1]", "effect[0]", "effect[1]"]
    assert means["effect[1]"] == pytest.approx(2 * means["raw[1]"])
