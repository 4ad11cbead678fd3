"""A failure in words: the test that failed, the sites at fault, and the remedy that fits."""

from pyro_amortize.base import Result
from pyro_amortize.program.layout import Layout

MAX_SITES = 6
# By a phrase of the test's own wording. The first that fits is given.
REMEDIES = {
    "numerical failure": "Make that computation sturdier, or rule out such values with a prior or an assert",
    "end of its support": "Give that site a prior with less mass at the end, or sample its logarithm",
    "same density in float64": "Leave refine=False out, or call torch.set_default_dtype(torch.float64)",
    "rounding in float64 changes": "Rewrite the model so that its large terms do not cancel",
    "has changed": "Train the guide again",
    "new prior": "Train on a prior that covers the new one",
    "truncated prior": "Train a guide for these data, or add rounds with resume=True",
    "range of training": "Train with sizes= or design= that cover these data",
    "unlike the model's": "Check the data and their units, and whether the model's priors allow them",
    "disagree": "Train on more simulations, or for longer",
    "guide's own": "Leave refine=False out, or train longer with resume=True",
    "plain run": "Remove any state or randomness that the model keeps outside pyro.sample",
    "tilt": "Soften the tilt, or write it into the model with pyro.factor and train on that",
    "not finite": "Check that the data are possible under the model",
    "swamps": "Give these sites lighter tails",
    "float64": "Centre and scale the data and the latents",
    "float32": "Centre and scale the data, or call torch.set_default_dtype(torch.float64)",
    "members disagree": "Train on more simulations, and check that the model can produce such data",
    "learned likelihood": "Train longer with resume=True, or on more simulations",
    "drift": "The posterior may be improper, so give these sites proper priors",
    "modes": "Constrain these sites so that one mode is left, as a positive or an ordered prior does",
    "diverged": "Give these sites tighter priors, or reparameterise the model",
    "budget": "Raise budget= to let the chains run longer, or tighten the priors of these sites",
    "": "Longer chains did not help, so tighten the priors of these sites, or reparameterise the model",
}


def explain_failures(result: Result, layout: Layout) -> list[str]:
    """A sentence for each data set that failed, and "" for the others."""
    texts = [""] * len(result.reason)
    for row in (~result.passed).nonzero()[:, 0].tolist():
        reason, sites = result.reason[row] or "no method passed its checks", []
        if result.at_fault.shape[1] == layout.size:
            by_site = layout.unpack(result.at_fault[row, None, None].to(layout.dtype))
            sites = [f"'{name}'" for name, flags in by_site.items() if flags.any()]
        remedy = next(text for phrase, text in REMEDIES.items() if phrase in reason)
        if "budget" in reason and "diverged" in reason:
            remedy += ". A higher budget= may help too"
        test, joint, cause = reason.partition(", and ")
        if sites:
            test += f", at {', '.join(sites[:MAX_SITES])}" + " and others" * (len(sites) > MAX_SITES)
        else:
            remedy = remedy.replace("these sites", "the latent sites")
        texts[row] = f"{test[0].upper()}{test[1:]}{joint}{cause}. {remedy}."
    return texts
