"""The first run of the model on a call, which shows what later runs must allow for."""

import math
import warnings

import torch

from pyro_amortize.arguments import Copier, is_equal
from pyro_amortize.errors import is_invalid_draw
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import Instance
from pyro_amortize.program.layout import Survey, require_size
from pyro_amortize.program.model import Model
from pyro_amortize.program.structure import Structure
from pyro_amortize.randomness import seeded

ATTEMPTS = 4  # the model may reject some values


def scout(
    model: Model, structure: Structure, call: Call, sets_params: bool, max_elements: float = math.inf
) -> Call:
    """Note on `model` what it writes to, and return the call with whole plates in the place of minibatches.

    With `sets_params`, the parameters that it makes stay in Pyro's store, as after a plain call.
    """
    with seeded(0), torch.no_grad(), model.isolated(initialises=sets_params):
        for attempt in range(ATTEMPTS):
            own = Call(model.signature, Copier()(call.values), call.named)
            run = Survey(Instance(model, structure, own, snapshots=True), from_prior=attempt % 2 == 1)
            try:
                with warnings.catch_warnings(action="ignore" if attempt else "default"):
                    run.instance.run_with(run, own.values)
                failure = None
            except Exception as error:
                failure = error
            model.writes_arguments |= not is_equal(own.values, call.values)
            model.writes_sites |= not all(is_equal(*pair) for pair in run.copies)
            if whole := _minibatch_arguments(own, run):
                model.takes_minibatch, call = True, call.replace(whole)
            elif failure is None:
                require_size(sum(visit.value.numel() for visit in run.visits.values()), max_elements)
                break
            elif not is_invalid_draw(failure):
                raise failure
    return call


def _minibatch_arguments(call: Call, run: Survey) -> dict[str, torch.Tensor]:
    """The model may select with these before it reaches their plate."""
    return {
        name: rows
        for indices, rows in run.plates.replaced.values()
        for name, given in call.given.items()
        if given is indices
    }
