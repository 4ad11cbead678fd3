import numpy as np
import pytest
import torch
import xarray as xr
from scipy import signal, stats

from pyro_amortize.diagnostics import c2st, compare, plot_comparison
from pyro_amortize.results import build_result, read_group, stack_padded


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def result(many=False, coords=None, **sites):
    groups = {"posterior": {name: draws[None] for name, draws in sites.items()}}
    return build_result(groups, plates={}, many=many, coords=coords)


@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_gap_ratio_and_c2st_match_exact_answers(rng, scale):
    a, b = scale * rng.normal(size=(2, 2000, 2))
    assert compare(result(z=a), result(z=b))["c2st"].item() == pytest.approx(0.5, abs=0.025)
    shifted = compare(result(z=a + np.array([scale, 0])), result(z=b))
    assert list(shifted["parameter"].values) == ["z[0]", "z[1]"]
    assert np.allclose(shifted["mean_gap"], [1, 0], atol=0.08)
    assert shifted["c2st"].item() == pytest.approx(stats.norm.cdf(0.5), abs=0.025)
    narrow = compare(result(z=a * [0.5, 1]), result(z=b))
    assert np.allclose(narrow["sd_ratio"], [0.5, 1], atol=0.05) and narrow["c2st"].item() > 0.62


def test_c2st_sees_correlation_and_discrete_sites(rng):
    a, b = rng.normal(size=(2, 1000, 2))
    assert compare(result(z=a @ [[1, 0.9], [0, 0.19**0.5]]), result(z=b))["c2st"].item() > 0.65
    common, rare = rng.binomial(1, 0.8, 1000), rng.binomial(1, 0.2, 1000)
    assert compare(result(k=common), result(k=rare))["c2st"].item() == pytest.approx(0.8, abs=0.03)


def test_copies_and_autocorrelation_do_not_inflate_c2st(rng):
    independent = rng.normal(size=(1000, 8))
    resampled = rng.normal(size=(100, 8))[rng.integers(100, size=1000)]
    chain = signal.lfilter([(1 - 0.9**2) ** 0.5], [1, -0.9], rng.normal(size=(1100, 8)), axis=0)[100:]
    for draws in (resampled, chain):
        assert compare(result(z=draws), result(z=independent))["c2st"].item() < 0.56
    collapsed = independent[rng.integers(2, size=1000)] + 0.01
    assert compare(result(z=collapsed), result(z=independent))["c2st"].item() > 0.9


def test_many_data_sets_with_padding_against_a_list(rng):
    a, b = ([rng.normal(size=(400, size)) for size in (2, 3)] for _ in range(2))
    a[1] += 3
    counts = [np.ones((400, size), int) for size in (2, 3)]
    many = result(True, {"dataset": ["u", "v"]}, z=stack_padded(a, 1), k=stack_padded(counts, 1))
    each = [result(z=z, k=k) for z, k in zip(b, counts, strict=True)]
    found = compare(many, each)
    assert found["mean_gap"].sel(dataset="u", parameter=["z[2]", "k[2]"]).isnull().all()
    assert found["mean_gap"].sel(dataset="v", parameter="z[2]").item() == pytest.approx(3, abs=0.3)
    assert found["c2st"][0] < 0.56 and found["c2st"][1] > 0.95
    assert len(plot_comparison(many, each)) == 6
    assert len(plot_comparison(many, each, dataset="u")) == 4


def test_labels_are_matched_and_either_container_is_read(rng):
    draws = rng.normal([0, 5], size=(100, 2))
    a = result(z=draws, fixed=np.full(100, 0.1), coords={"z_dim_0": ["p", "q"]})
    b = result(z=draws[:, ::-1], fixed=np.full(100, 0.1), coords={"z_dim_0": ["q", "p"]})
    found = compare(a, xr.DataTree.from_dict({"posterior": read_group(b, "posterior")}), c2st=False)
    assert np.allclose(found["mean_gap"], 0) and np.allclose(found["sd_ratio"], 1)
    axes = plot_comparison(a, b, labels=("guide", "NUTS"))
    assert [ax.get_title() for ax in axes] == ["z[p]", "z[q]", "fixed"]
    assert axes[0].get_legend_handles_labels()[1] == ["guide", "NUTS"]


def test_mismatches_are_errors(rng):
    z = rng.normal(size=(50, 2))
    for other, message in [
        (result(z=z, w=z), "different sites"),
        (result(z=z[:, :1]), "different shapes"),
        (result(z=z[:5]), "at least 20 draws"),
        (result(z=np.where(z > 1, np.nan, z)), "NaN"),
        ([result(z=z)] * 2, "numbers of data sets"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(result(z=z), other)
    assert compare(result(z=z), result(z=z, w=z), var_names=["z"], c2st=False).sizes["parameter"] == 2


def test_sbibms_c2st_reaches_the_best_possible_accuracy():
    reference, draws = 1000 * torch.randn(2, 600, 1)
    assert c2st(reference, draws) == pytest.approx(0.5, abs=0.04)
    assert c2st(reference, draws + 2000) == pytest.approx(stats.norm.cdf(1), abs=0.03)
    with pytest.raises(ValueError, match="one shape"):
        c2st(reference, draws[:100])


def test_a_comparison_prints_as_a_table(rng):
    z = rng.normal(size=(100, 2))
    found = compare(result(z=z + z.std(0, ddof=1) * [0, 2]), result(z=z), c2st=False)
    lines = repr(found).splitlines()
    assert "at most 2.00 sd" in lines[0] and lines[-1].split() == ["z[1]", "2", "1"]
    assert "<table" in found._repr_html_() and "mean_gap" in repr(found.max())
    skipped = result(True, z=np.stack([z, z * np.nan], 1))
    assert compare(skipped, skipped)["c2st"].isnull().values.tolist() == [False, True]
