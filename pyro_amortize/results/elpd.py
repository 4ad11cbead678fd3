"""ArviZ's result of `loo`, whose fields have other names before and after version 1."""

import warnings
from importlib.metadata import version
from typing import Any

import numpy as np

from pyro_amortize.results.containers import read_group

JITTER = 1e-9  # on the log likelihood, since ArviZ cannot fit a tail to a term that no draw moves


def _fields() -> tuple[str, str, str]:
    """Those of the total, the effective number of parameters, and the pointwise terms."""
    return ("elpd_loo", "p_loo", "loo_i") if version("arviz").startswith("0.") else ("elpd", "p", "elpd_i")


def pointwise_loo(result: Any) -> Any:
    """For a result with one site in its log likelihood, which is changed. ArviZ's warnings are left out."""
    import arviz as az

    ((name, terms),) = read_group(result, "log_likelihood").data_vars.items()
    is_constant = terms.max(("chain", "draw")) == terms.min(("chain", "draw"))
    if is_constant.any():
        noise = np.random.default_rng(0).random(terms.shape)
        result["log_likelihood"][name] = terms + is_constant * terms.copy(data=JITTER * noise)
    with warnings.catch_warnings(action="ignore"):
        return az.loo(result, pointwise=True)


def read_pointwise(loo: Any) -> tuple[np.ndarray, float]:
    """Each point's k-hat, and the highest that can be trusted."""
    return np.ravel(loo.pareto_k), float(loo.good_k)


def with_refits(loo: Any, points: np.ndarray, exact: np.ndarray) -> Any:
    """The same result, in which these points have their exact terms."""
    total, complexity, pointwise = _fields()
    terms, pareto_k = (np.array(getattr(loo, name), float) for name in (pointwise, "pareto_k"))
    gain = float((exact - terms.flat[points]).sum())
    terms.flat[points], pareto_k.flat[points] = exact, 0
    getattr(loo, pointwise).values, loo.pareto_k.values = terms, pareto_k
    changes = {total: getattr(loo, total) + gain, complexity: getattr(loo, complexity) - gain}
    changes |= {"se": float(np.sqrt(terms.size * terms.var())), "warning": not (pareto_k <= loo.good_k).all()}
    for name, value in changes.items():
        setattr(loo, name, value)
    return loo
