import pytest
import torch
from pyro.infer.mcmc.util import diagnostics, print_summary

from pyro_amortize.results.statistics import mixing, summary_table


@pytest.mark.parametrize("shape", [(1, 101), (3, 80, 2, 4), (2, 4, 1)])
def test_the_figures_and_the_table_are_pyros(shape, capsys):
    draws = torch.randn(shape).double()
    draws = draws + draws.roll(1, 1)
    torch.testing.assert_close(mixing(draws), dict(diagnostics({"a": draws})["a"]))
    print_summary({"a": draws}, prob=0.8)
    assert summary_table({"a": draws}, 0.8).split() == capsys.readouterr().out.split()


def test_a_million_draws_need_no_square_matrix():
    repeated = torch.randn(1, 250_000).repeat_interleave(4, 1)
    assert mixing(repeated)["n_eff"] == pytest.approx(250_000, rel=0.05)


def test_too_few_draws_give_nan_and_a_long_table_is_cut():
    assert mixing(torch.randn(1, 3, 2))["r_hat"].isnan().all()
    assert summary_table({"a": torch.randn(1, 10, 1500)}, 0.9).splitlines()[-1].startswith("1,460 more rows")
