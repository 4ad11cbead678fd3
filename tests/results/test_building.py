import json

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pyro_amortize.results import build_result, read_group, stack_padded

OLD_ARVIZ = az.__version__.startswith("0.")
Y = np.random.default_rng(0).normal(1, 1, 12)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def normal_mean(y=Y, offset=0.0, **options):
    """The exact posterior of y ~ Normal(mu, 1) under a flat prior, in every group."""
    rng = np.random.default_rng(1)
    mu = rng.normal(np.mean(y) + offset, np.size(y) ** -0.5, (2, 500))
    mean = mu.reshape(mu.shape + (1,) * np.ndim(y)) + 0 * y
    groups = {
        "posterior": {"mu": mu, "beta": rng.normal(size=(2, 500, 2))},
        "log_likelihood": {"y": stats.norm.logpdf(y, mean)},
        "posterior_predictive": {"y": rng.normal(mean)},
        "prior": {"mu": 3 * mu[:1]},
        "prior_predictive": {"y": rng.normal(3 * mean[:1])},
        "observed_data": {"y": y},
        "constant_data": {"mask": np.ones(3, bool)},
        "checks": {"method": np.array("importance"), "in_range": np.array(True), "r_hat": np.array(np.nan)},
        "sample_stats": {"diverging": np.zeros((2, 500), bool)},
    }
    return build_result(groups, plates={"y": ["rows"] * np.ndim(y)}, many=False, **options)


def posterior(shapes, plates=None, **options):
    variables = {site: np.zeros((1, 4, *shape)) for site, shape in shapes.items()}
    return build_result({"posterior": variables}, plates=plates or {}, many=False, **options)


def assert_round_trip(result, path):
    result.to_netcdf(str(path))
    loaded = az.from_netcdf(str(path))
    assert set(loaded) == set(result)
    for group in result:
        xr.testing.assert_identical(read_group(loaded, group), read_group(result, group))
    return loaded


def test_the_container_is_native_and_plates_name_dimensions():
    result = normal_mean()
    assert isinstance(result, az.InferenceData if OLD_ARVIZ else xr.DataTree)
    assert result.posterior["beta"].dims == ("chain", "draw", "beta_dim_0")
    assert result.log_likelihood["y"].dims == ("chain", "draw", "rows")
    assert result.observed_data["y"].dims == ("rows",)
    assert result.checks["method"].item() == "importance"


def test_summary_loo_and_compare_give_exact_answers():
    result = normal_mean()
    assert float(az.summary(result, round_to=3).loc["mu", "mean"]) == pytest.approx(Y.mean(), abs=0.04)
    others = (Y.sum() - Y) / (len(Y) - 1)
    exact = stats.norm.logpdf(Y, others, np.sqrt(1 + 1 / (len(Y) - 1))).sum()
    loo = az.loo(result)
    assert (loo.elpd_loo if OLD_ARVIZ else loo.elpd) == pytest.approx(exact, abs=0.15)
    assert list(az.compare({"off": normal_mean(offset=0.7), "right": result}).index) == ["right", "off"]


@pytest.mark.parametrize("plot", ["plot_trace", "plot_pair", "plot_forest"])
def test_arviz_plots_draw(plot):
    getattr(az, plot)(normal_mean())
    assert any(axes.has_data() for axes in plt.gcf().axes)


@pytest.mark.parametrize("group", ["prior", "posterior"])
def test_predictive_plots_draw(group):
    if OLD_ARVIZ:
        az.plot_ppc(normal_mean(), group=group, num_pp_samples=5)
    else:
        az.plot_ppc_dist(normal_mean(), group=f"{group}_predictive", num_samples=5)
    assert len(plt.gcf().axes[0].lines) >= 5


def test_netcdf_keeps_everything_and_awkward_attrs(tmp_path):
    attrs = {"refine": True, "seed": None, "sizes": {"rows": (1, np.int64(5))}, "seconds": 1.5}
    loaded = assert_round_trip(normal_mean(attrs=attrs), tmp_path / "result.nc")
    assert loaded.attrs["refine"] == 1 and "seed" not in loaded.attrs
    assert json.loads(loaded.posterior.attrs["sizes"]) == {"rows": [1, 5]}


@pytest.mark.filterwarnings("ignore")
def test_a_scalar_observation_works_in_loo_and_netcdf(tmp_path):
    result = normal_mean(np.array(0.5))
    assert result.posterior["mu"].dims == ("chain", "draw")
    assert result.observed_data["y"].shape == (1,)
    assert az.loo(result).n_data_points == 1
    assert_round_trip(result, tmp_path / "result.nc")


def test_many_data_sets_with_labels_and_a_shorter_log_likelihood(tmp_path):
    groups = {
        "posterior": {"mu": np.zeros((1, 3, 3, 3))},
        "log_likelihood": {"y": np.zeros((1, 3, 3, 5))},
        "observed_data": {"y": np.zeros((3, 5, 2))},
        "checks": {"verdict": np.array(["pass", "fail", "unchecked"])},
        "prior": {},
    }
    result = build_result(
        groups,
        plates={"y": ["rows", None], "mu": ["groups"]},
        many=True,
        dims={"y": [None, "side"], "mu": ["school"]},
        coords={"side": ["left", "right"], "dataset": ["a", "b", "c"]},
    )
    assert "prior" not in list(result)
    assert result.posterior["mu"].dims == ("chain", "draw", "dataset", "school")
    assert result.log_likelihood["y"].dims == ("chain", "draw", "dataset", "rows")
    assert result.observed_data["y"].sel(side="left", dataset="a").dims == ("rows",)
    assert result.checks["verdict"].sel(dataset="b").item() == "fail"
    assert_round_trip(result, tmp_path / "result.nc")


def test_awkward_names_lose_no_site(tmp_path):
    shapes = {"school": (3,), "draw": (), "dataset": (2,), "a/b": (2,), "a.b": ()}
    plates = {"school": ["school"], "dataset": ["chain"], "a/b": ["p/q"]}
    result = posterior(shapes, plates, coords={"school": list("xyz")})
    assert list(result.posterior.data_vars) == ["school", "draw_", "dataset_", "a.b_", "a.b"]
    assert result.posterior["a.b_"].attrs["site"] == "a/b"
    assert list(result.posterior["school"]["school_dim"].values) == list("xyz")
    assert_round_trip(result, tmp_path / "result.nc")


def test_one_plate_with_two_lengths():
    shapes, plates = {"a": (2,), "b": (5,)}, {"a": ["rows"], "b": ["rows"]}
    assert dict(posterior(shapes, plates).posterior.sizes) == {"chain": 1, "draw": 4, "rows": 5, "rows_2": 2}
    assert posterior(shapes, plates, coords={"rows": ["u", "v"]}).posterior["a"].dims[-1] == "rows"


NAMES = st.sampled_from(["a", "a_", "a_dim", "a_dim_0", "a_dim_1", "a_2", "a/b", "a.b", "chain", "dataset"])


@given(
    st.dictionaries(NAMES, st.lists(st.tuples(st.none() | NAMES, st.integers(1, 3)), max_size=3), min_size=1)
)
def test_any_names_keep_every_site_and_shape(sites):
    shapes = {site: tuple(length for _, length in axes) for site, axes in sites.items()}
    plates = {site: [plate for plate, _ in axes] for site, axes in sites.items()}
    variables = read_group(posterior(shapes, plates), "posterior").data_vars
    assert {value.attrs.get("site", name): value.shape[2:] for name, value in variables.items()} == shapes
    assert all(len(set(value.dims)) == value.ndim for value in variables.values())


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dims": {"a": ["p", "q"]}}, "names 2 dimensions"),
        ({"dims": {"a": "p"}}, "list of names"),
        ({"dims": {"a": ["a"]}}, "cannot use 'a'"),
        ({"dims": {"a": ["p"]}, "coords": {"p": [1, 2]}}, "2 labels"),
    ],
)
def test_bad_labels_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        posterior({"a": (3,)}, **options)


def test_read_group_names_what_is_wrong():
    with pytest.raises(ValueError, match="no 'prior' group"):
        read_group(posterior({"a": ()}), "prior")
    with pytest.raises(TypeError, match="to_arviz"):
        read_group(np.zeros(3), "posterior")


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=4),
    st.sampled_from([np.float32, np.int64, np.uint8, bool]),
    st.integers(0, 2),
)
def test_padding_keeps_values_and_marks_the_rest(sizes, dtype, axis):
    stacked = np.moveaxis(stack_padded([np.ones((2, size), dtype) for size in sizes], axis), axis, 0)
    assert stacked.shape == (len(sizes), 2, max(sizes))
    for row, size in zip(stacked, sizes, strict=True):
        assert (row[:, :size] == 1).all()
        assert (np.isnan(row[:, size:]) if dtype is np.float32 else row[:, size:] == -1).all()


def test_padding_refuses_unequal_ranks():
    with pytest.raises(ValueError, match="number of dimensions"):
        stack_padded([np.ones(2), np.ones((2, 2))], 0)
