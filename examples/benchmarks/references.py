"""NumPyro's NUTS on the workloads: long runs as references, and the error of other draws against them."""

from pathlib import Path

import numpy as np

from examples.benchmarks.workloads import load

RESULTS = Path(__file__).resolve().parents[2] / ".results"
# NUTS is biased in a funnel, so the references draw these sites non-centred.
FUNNELS = {"growth_groups": ["own"], "seeds": ["b"], "centred_walk": ["steps"]}


def reference(workload, seed: int = 0, long: bool = False) -> dict[str, np.ndarray]:
    """Draws by site for one data set, with short steps. They are kept on disk."""
    name = workload if isinstance(workload, str) else workload.__name__
    path = RESULTS / "references" / f"{name}_{seed}{'_long' * long}.npz"
    if not path.exists():
        import jax
        from numpyro import handlers, infer
        from numpyro.infer.reparam import LocScaleReparam

        model, data = load(workload, "numpyro")
        config = {site: LocScaleReparam(0.0) for site in FUNNELS.get(name, ())}
        kernel = infer.NUTS(handlers.reparam(model, config), target_accept_prob=0.95)
        mcmc = infer.MCMC(kernel, num_warmup=1000, num_samples=60_000 if long else 10_000, progress_bar=False)
        mcmc.run(jax.random.key(0), *data(seed))
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **{site: x for site, x in mcmc.get_samples().items() if "_decentered" not in site})
    return dict(np.load(path))


def quartile_error(draws, reference: dict[str, np.ndarray]) -> float:
    """The worst gap between quartiles, in the reference's sds. A mixture's components are sorted first."""
    errors = []
    for site in reference:
        a, b = (
            _sorted({name: np.asarray(side[name]) for name in reference})[site] for side in (draws, reference)
        )
        gaps = np.quantile(a, [0.25, 0.5, 0.75], axis=0) - np.quantile(b, [0.25, 0.5, 0.75], axis=0)
        errors.append(np.abs(gaps / b.std(0)).max())
    return float(max(errors))


def _sorted(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if "centre" not in draws:
        return draws
    order = draws["centre"].argsort(1)
    return draws | {site: np.take_along_axis(draws[site], order, 1) for site in ("centre", "weight")}
