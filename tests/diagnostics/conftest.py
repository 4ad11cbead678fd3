import pytest

from pyro_amortize.diagnostics import hooks


@pytest.fixture(autouse=True)
def exact_posteriors_stand_in_for_amortized(monkeypatch):
    monkeypatch.setattr(hooks, "simulate_and_fit", lambda rng, fake, *rest: fake._simulate_and_fit(*rest[:3]))
    monkeypatch.setattr(hooks, "summaries", lambda fake: fake._summaries())
