"""Simulation-based calibration: is the inference faithful to the model?"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pyro_amortize.diagnostics import hooks
from pyro_amortize.diagnostics.calibration_report import CalibrationReport, Estimates
from pyro_amortize.diagnostics.joint import MAX_DRAWS, MAX_PARAMETERS, assess_jointly
from pyro_amortize.diagnostics.reports import check_level
from pyro_amortize.diagnostics.uniformity import fractional_ranks
from pyro_amortize.randomness import draw_seed, generator, seeded

MIN_DATASETS = 50
MIN_DRAWS = 20
_BUILT_IN = ("log_likelihood", "TARP", "classifier")

Quantity = Callable[[dict[str, Tensor]], Tensor]


class FittedSimulations(Protocol):
    """Fresh simulations, each with its posterior draws. Tensors lead with `(datasets, [draws])`."""

    @property
    def truth(self) -> Mapping[str, Tensor]: ...
    @property
    def draws(self) -> Mapping[str, Tensor]: ...
    @property
    def observed(self) -> Mapping[str, Tensor]: ...
    @property
    def summaries(self) -> Tensor: ...
    @property
    def log_likelihood(self) -> Callable[[], tuple[Tensor, Tensor]] | None: ...


def calibrate(
    amortized: Any,
    model_args: Any = None,
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    num_datasets: int = 500,
    seed: int | None = None,
    quantities: Mapping[str, Quantity] | None = None,
    level: float = 0.05,
    simulations: Any = None,
) -> CalibrationReport:
    """Simulate data sets from the model, fit each, and test whether the truth looks like one of its draws.

    Under a right posterior, the rank of f(truth, data) among f(draw, data) is uniform for every f
    (Talts et al. 2018; Modrák et al. 2023). The f's are each parameter, the log likelihood where there is
    one, a TARP distance, a classifier's score, and `quantities`.

    Args:
        amortized: The `Amortized` to test, with its own `num_samples`, `refine` and `model`.
        model_args, model_kwargs: The model's arguments; by default, those that the guide was fitted with,
            or else those of the last run.
        num_datasets: How many data sets to simulate; at least 50.
        seed: Makes the report repeatable, and leaves the global random state alone.
        quantities: `{name: f}`, where f maps `{site: value}`, for one draw and its observed data, to a
            scalar tensor. It runs under `torch.func.vmap`.
        level: The most that the chance of failing a right posterior may be, over all tests together.
        simulations: Stored ones that the guide was not trained on, as for `fit`, in place of new ones. For a
            model from `pa.from_simulations` they default to those that training held out.
    """
    check_level(level)
    _check_count("data sets (num_datasets)", num_datasets, MIN_DATASETS)
    rng = generator(seed)
    with seeded(draw_seed(rng)):
        fitted = hooks.simulate_and_fit(rng, amortized, model_args, model_kwargs, num_datasets, simulations)
        return assess(np.random.default_rng(draw_seed(rng)), fitted, quantities, level)


@torch.no_grad()
def assess(
    rng: np.random.Generator,
    fitted: FittedSimulations,
    quantities: Mapping[str, Quantity] | None = None,
    level: float = 0.05,
) -> CalibrationReport:
    """The statistics of `calibrate`, for simulations that are already fitted."""
    sites = _checked_sites(fitted)
    labels = [_label(site, index) for site in sites for index in np.ndindex(*fitted.truth[site].shape[1:])]
    truth = [fitted.truth[site].reshape(len(fitted.truth[site]), -1) for site in sites]
    draws = [fitted.draws[site].reshape(*fitted.draws[site].shape[:2], -1) for site in sites]
    by_site = [_ranks(*values, rng) for values in zip(sites, truth, draws, strict=True)]
    ranks = dict(zip(labels, np.concatenate(by_site, 1).T, strict=True))

    others = {}
    if fitted.log_likelihood is not None:
        others["log_likelihood"] = _ranks("log_likelihood", *fitted.log_likelihood(), rng)
    joint = assess_jointly(_pool(truth, draws, rng), _context(fitted), rng)
    others |= joint.ranks
    for name, quantity in (quantities or {}).items():
        if name in ranks or name in _BUILT_IN:
            raise ValueError(f"The name {name!r} is taken by another row of the report; rename the quantity.")
        values = _evaluate(name, quantity, fitted)
        others[name] = _ranks(name, values[:, 0], values[:, 1:], rng)
    # A site may have the name of a built-in row.
    rows = {name: f"{name} (joint)" if name in ranks else name for name in others}
    ranks |= {rows[name]: others[name] for name in others}

    moments = [_moments(values) for values in draws]
    estimates = Estimates(
        truth=np.concatenate([_numpy(values) for values in truth], 1),
        mean=np.concatenate([mean for mean, _ in moments], 1),
        sd=np.concatenate([sd for _, sd in moments], 1),
    )
    return CalibrationReport(
        ranks, {rows["classifier"]: joint.p_classifier}, estimates, draws[0].shape[1], level
    )


def _context(fitted: FittedSimulations, max_features: int = 32) -> np.ndarray:
    """The guide's summaries of each data set. With no guide: its values if they are few, or their moments."""
    if fitted.summaries.numel():
        return _numpy(fitted.summaries)
    features = [np.zeros((len(next(iter(fitted.truth.values()))), 1))]
    for value in fitted.observed.values():
        values = np.ma.masked_invalid(_numpy(value).reshape(len(value), -1))
        moments = np.ma.column_stack([values.mean(1), values.std(1), values.min(1), values.max(1)])
        features += [moments, values] if values.shape[1] <= max_features else [moments]
    return np.nan_to_num(np.ma.column_stack(features).filled(0))


def _checked_sites(fitted: FittedSimulations) -> list[str]:
    sites = [site for site, value in fitted.truth.items() if value.shape[1:].numel()]
    if not sites:
        raise ValueError("There is no latent site of a fixed shape to calibrate.")
    for site in sites:
        truth, draws = fitted.truth[site], fitted.draws[site]
        if draws.shape[:1] + draws.shape[2:] != truth.shape:
            raise ValueError(f"Draws of {site!r} have shape {draws.shape}, but its truth has {truth.shape}.")
        _check_count("data sets (num_datasets)", len(truth), MIN_DATASETS)
        _check_count("draws (num_samples)", draws.shape[1], MIN_DRAWS)
        if not (truth.isfinite().all() and draws.isfinite().all()):
            raise ValueError(f"Site {site!r} has NaN or infinite values, so it cannot be calibrated.")
    if not fitted.summaries.isfinite().all():
        raise ValueError("The summaries of the simulated data have NaN or infinite values.")
    return sites


def _check_count(what: str, count: int, least: int) -> None:
    if count < least:
        raise ValueError(f"Calibration needs at least {least} {what}, but got {count}.")


def _label(site: str, index: tuple[int, ...]) -> str:
    return f"{site}[{', '.join(map(str, index))}]" if index else site


def _ranks(name: str, truth: Tensor, draws: Tensor, rng: np.random.Generator) -> np.ndarray:
    if truth.isnan().any() or draws.isnan().any():
        raise ValueError(f"{name!r} is NaN for some draws. Data of varying size are padded with NaN.")
    true, values = truth.cpu().numpy()[:, None], draws.cpu().numpy()
    return fractional_ranks((values < true).sum(1), (values == true).sum(1), values.shape[1], rng)


def _pool(truth: list[Tensor], draws: list[Tensor], rng: np.random.Generator) -> np.ndarray:
    """The truth, then evenly spaced draws, of as many parameters as the joint tests can afford."""
    count = draws[0].shape[1]
    kept = np.linspace(0, count - 1, min(count, MAX_DRAWS)).astype(int).tolist()
    columns = [(site, column) for site, values in enumerate(truth) for column in range(values.shape[1])]
    # Small sites first: they are the global parameters, which many local ones would crowd out.
    columns.sort(key=lambda pair: (truth[pair[0]].shape[1], rng.random()))
    pooled = [
        np.column_stack([_numpy(truth[site][:, column]), _numpy(draws[site][:, kept, column])])
        for site, column in columns[:MAX_PARAMETERS]
    ]
    return np.stack(pooled, -1)


def _evaluate(name: str, quantity: Quantity, fitted: FittedSimulations) -> Tensor:
    """The quantity as `(datasets, 1 + draws)`. One call covers the truth and the draws, so ties are exact."""

    def of_draw(latent: dict[str, Tensor], observed: dict[str, Tensor]) -> Tensor:
        return quantity({**observed, **latent})

    pool = {site: torch.cat([value[:, None], fitted.draws[site]], 1) for site, value in fitted.truth.items()}
    of_datasets = torch.func.vmap(torch.func.vmap(of_draw, in_dims=(0, None)), chunk_size=32)
    try:
        values = of_datasets(pool, dict(fitted.observed))
    except Exception as error:
        error.add_note(
            f"The quantity {name!r} runs under torch.func.vmap, on the sites {[*pool, *fitted.observed]}."
        )
        raise
    if values.ndim != 2:
        raise ValueError(f"The quantity {name!r} must give a scalar, but gave {tuple(values.shape[2:])}.")
    return values


def _moments(draws: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Mean and sd over the draws, taken about the first so that a constant's are exact."""
    moments = []
    for chunk in draws.split(64):
        values = _numpy(chunk)
        offsets = values - values[:, :1]
        moments.append((values[:, 0] + offsets.mean(1), offsets.std(1, ddof=1)))
    means, sds = zip(*moments, strict=True)
    return np.concatenate(means), np.concatenate(sds)


def _numpy(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()
