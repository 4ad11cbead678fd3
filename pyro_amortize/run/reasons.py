"""Failures in words: the worst first, with the sites at fault and a remedy that the call can use."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyro_amortize.program.layout import Layout
from pyro_amortize.samplers.result import Failure, Result

MAX_SITES, MAX_FAILURES = 6, 3
_RESCALE = "Centre and scale the data and the latents"
_REPARAMETERISE = "Give {sites} tighter priors, or reparameterise the model"
_ONE_MODE = (
    "Constrain {sites} so that one mode is left, as a positive or an ordered prior does. If only predictions "
    "matter, name their sites in check="
)
_RETRAIN_RANGE = "Train with sizes= or design= that cover these data"
_SOFTEN = "Soften the tilt, or write it into the model with pyro.factor and train on that"


class Wording(NamedTuple):
    """`text` is filled with the failure's values. If `compares`, they are a finding and its limit."""

    text: str
    remedy: str
    compares: str = ""  # the type of format that both get


# The worst come first: those that explain others, then those that put the draws furthest off.
WORDINGS = {
    "interrupted": Wording("the run was interrupted", "Run it again"),
    "numerical_edge": Wording(
        "a numerical failure cuts off the draws ({})",
        "Make that computation sturdier, or rule out such values with a prior or an assert",
    ),
    "support_end": Wording(
        "the draws of '{}' lie closer to the end of its support than float64 can hold",
        "Give that site a prior with less mass at the end, or sample its logarithm",
    ),
    "rounding": Wording(
        "rounding in {} changes the log density by about {:.2g}",
        "Rewrite the model so that its large terms do not cancel",
    ),
    "imprecise": Wording(
        "the density differs from the same density in float64",
        "Leave refine=False out, or call torch.set_default_dtype(torch.float64)",
    ),
    "not_plain": Wording(
        "the batched density differs from that of a plain run of the model",
        "Remove any state or randomness that the model keeps outside pyro.sample",
    ),
    "changed": Wording("the model has changed since the guide was trained, at {}", "Train the guide again"),
    "no_density": Wording(
        "the density is not finite at any point that was tried",
        "Check that the data are possible under the model",
    ),
    "drift": Wording(
        "the draws drift without bound", "The posterior may be improper, so give {sites} proper priors"
    ),
    "coarse_draws": Wording("{} is too coarse to tell the draws apart", _RESCALE),
    "coarse_density": Wording("{} is too coarse for a log density of {:.3g}", _RESCALE),
    "noisy_tail": Wording("rounding in {} swamps the density far in a tail", "Give {sites} lighter tails"),
    "many_modes": Wording("there are more than {} separate modes", _ONE_MODE),
    "separate_modes": Wording("the chains settled in separate modes, with an R-hat of {:.1f}", _ONE_MODE),
    "mode_weights": Wording(
        "a separate mode's share of the mass has a standard error of {}, above {}", _ONE_MODE, "g"
    ),
    "other_mode": Wording("a search found a mode that the fit lacks", _ONE_MODE),
    "labels": Wording("permuting the labels changes the density", _ONE_MODE),
    "r_hat": Wording("the chains did not mix: R-hat is {}, above {}", _REPARAMETERISE, "g"),
    "divergences": Wording(
        "{} of the transitions diverged, above {}",
        _REPARAMETERISE + ". A higher target_accept_prob= may help too",
        "%",
    ),
    "twins": Wording("{} is too coarse to tell two coordinates apart", _RESCALE),
    "ess": Wording("the effective sample size is {}, under {}", _REPARAMETERISE, "g"),
    "widening": Wording(
        "{:.0f} transitions diverged, and shorter steps may find a wider posterior",
        "Raise target_accept_prob=, or reparameterise the model",
    ),
    "tail": Wording(
        "{} of independent chains' points lie beyond the proposal, above {}", _REPARAMETERISE, "%"
    ),
    "pareto_k": Wording("the weights' k-hat is {}, above {}", _REPARAMETERISE, "g"),
    "efficiency": Wording("{} of the proposals are effective, under {}", _REPARAMETERISE, "%"),
    "numerical": Wording("a sampler's linear algebra failed ({})", _RESCALE),
    "new_support": Wording(
        "the new prior has mass outside the support of the training prior",
        "Train on a prior that covers the new one",
    ),
    "out_of_range": Wording("the sizes or covariates lie outside the range of training", _RETRAIN_RANGE),
    "mismatch": Wording(
        "{}", "Give the model the priors and the likelihood that the simulations were made with"
    ),
    "overconfident": Wording("the guide is overconfident: {}", "Train on more simulations, or for longer"),
    "odd_shape": Wording(
        "the data are unlike the model's simulations: {} (p = {:.1g})",
        "Let the simulator make such data. If a few rows are wild, train with fit(contamination=0.05)",
    ),
    "atypical": Wording(
        "the data are unlike the model's simulations (p = {:.1g})",
        "Check the data and their units, and whether the model's priors allow them",
    ),
    "draws_out_of_range": Wording("the draws lie outside the range of training", _RETRAIN_RANGE),
    "disagreement": Wording(
        "the ensemble's members disagree by {:.2g} sd", "Train on more simulations, or for longer"
    ),
    "unconfirmed": Wording(
        "simulations do not confirm the learned likelihood",
        "Train longer with resume=True, or on more simulations",
    ),
    "truncated": Wording(
        "{:.0%} of the draws lie at the edge of the guide's truncated prior",
        "Train a guide for these data, or add rounds with resume=True",
    ),
    "draws_not_finite": Wording(
        "some draws are not finite", "Check that the data are possible under the model"
    ),
    "tilt_weights": Wording("the weights of the tilt or the new prior collapsed", _SOFTEN),
    "tilt_draws": Wording("the tilt leaves too few distinct draws", _SOFTEN),
    "tilt_shift": Wording("the tilt moves the draws {:.0f} sd, beyond the guide's reach", _SOFTEN),
    "raw": Wording(
        "the guide's own {} differ from the corrected ones",
        "Leave refine=False out, or train longer with resume=True",
    ),
    "unfinished": Wording("no sampler finished", _REPARAMETERISE),
    "budget": Wording("the budget is spent", "Raise budget=, or leave it out"),
    "deadline": Wording("the time ran out", "Raise max_seconds="),
}
_RANKS = {code: rank for rank, code in enumerate(WORDINGS)}
_STOPS = ("budget", "deadline")
_MENDED_BY_TIME = ("r_hat", "ess", "unfinished", "pareto_k", "efficiency", "tail", "imprecise")


def explain_failures(result: Result, layout: Layout, checked: Sequence[str] = ()) -> list[str]:
    """Some sentences for each data set that failed, and "" for the others."""
    return [_explained(failures, layout, checked) if failures else "" for failures in result.failures]


def _explained(failures: Sequence[Failure], layout: Layout, checked: Sequence[str]) -> str:
    by_code = {failure.code: failure for failure in reversed(failures)}
    worst, *others = sorted(by_code.values(), key=lambda failure: _RANKS[failure.code])
    stops = [failure for failure in others if failure.code in _STOPS]
    others = [failure for failure in others if failure.code not in (*_STOPS, "unfinished")][
        : MAX_FAILURES - 1
    ]
    sites = _sites(worst, layout, checked)
    listed = ", ".join(f"'{name}'" for name in sites[:MAX_SITES]) + " and others" * (len(sites) > MAX_SITES)
    sentences = [_worded(worst) + f", at {listed}" * bool(sites)]
    sentences += [f"also, {' and '.join(map(_worded, others + stops))}"] * bool(others + stops)
    remedies = [WORDINGS[failure.code].remedy for failure in (*stops, worst)]
    if stops and worst.code in _MENDED_BY_TIME:
        remedies.pop()
    sentences += [
        text.replace("{sites}", "these sites" if sites else "the latent sites") for text in remedies
    ]
    return " ".join(f"{text[0].upper()}{text[1:]}." for text in sentences)


def _worded(failure: Failure) -> str:
    wording, values = WORDINGS[failure.code], failure.values
    return wording.text.format(
        *(_told_apart(values[0], values[1], wording.compares) if wording.compares else values)
    )


def _told_apart(found: float, limit: float, kind: str) -> tuple[Any, ...]:
    """With as many digits as it takes for the two to differ."""
    factor, unit = (100, "%") if kind == "%" else (1, "")
    for digits in range(3, 12):
        texts = tuple(f"{factor * x:.{digits}g}{unit}" for x in (found, limit))
        if texts[0] != texts[1] or math.isnan(found):
            break
    return texts


def _sites(failure: Failure, layout: Layout, checked: Sequence[str]) -> list[str]:
    flags = failure.at_fault
    if flags is None:
        return []
    sizes = [layout.sites[name].shape.numel() for name in checked]
    if failure.code in ("r_hat", "ess", "separate_modes") and checked and len(flags) == sum(sizes):
        return [name for name, own in zip(checked, flags.split(sizes), strict=True) if own.any()]
    if len(flags) != layout.size:
        return []
    return [name for name, own in layout.unpack(flags[None, None].to(layout.dtype)).items() if own.any()]
