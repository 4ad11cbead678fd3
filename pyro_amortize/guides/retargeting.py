"""Using a guide for another model, as `model=` asks."""

import math
from dataclasses import dataclass

import torch

from pyro_amortize.arguments import Arguments
from pyro_amortize.density.joint import prior_draws
from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.guides.proposing import GuideProposer
from pyro_amortize.guides.reader import ProgramCache
from pyro_amortize.program.fingerprint import Fingerprint
from pyro_amortize.program.layout import take
from pyro_amortize.program.program import Program
from pyro_amortize.randomness import seeded_with_generator
from pyro_amortize.settings import Settings

COMPARED_DRAWS, COMPARED_IF_SLOW = 2000, 400
MAX_BEYOND = 0.05  # of the new prior may lie beyond all the draws of the old one


@dataclass(frozen=True)
class NewMass:
    """The share of a new prior that lies where the training prior had none."""

    site: str
    share: float
    is_impossible: bool  # outside the training prior's support, and not just far in its tails

    def __str__(self) -> str:
        where = "outside the support" if self.is_impossible else "far in the tails"
        return (
            f"The prior of model= has mass where the training prior had none: {self.share:.1%} of it lies "
            f"{where} of the training prior of '{self.site}'. The guide knows nothing there, and only the "
            "model's density can make up for that. Train on a prior that covers the new one."
        )


class Retargeting:
    """The model of `model=`, which is compared with the guide's own once for each change of either."""

    def __init__(self) -> None:
        self._programs = ProgramCache()
        self._new_mass: NewMass | None = None

    def target(
        self, own: Program, example: Arguments, settings: Settings, proposer: type[GuideProposer]
    ) -> tuple[Program, NewMass | None]:
        """The other model, laid out as the guide's `own`, and any mass of its prior that training lacked."""

        def read(example: Arguments) -> Program:
            assert settings.model is not None
            target = own.retarget(settings.model, example)
            is_checked = bool(settings.check) and not target.structure.no_density
            if (changeable := proposer.changeable_sites(own, target, is_checked)) is not None:
                _require_same_beyond(own, target, changeable)
            self._new_mass = _new_mass(own, target)
            return target

        key = id(own), id(settings.model), bool(settings.check)
        return self._programs.current(example, read, key), self._new_mass


def _require_same_beyond(own: Program, target: Program, changeable: list[str]) -> None:
    if changed := Fingerprint.of(target, ignoring=changeable).changed_sites(own, target.example.call):
        raise UnsupportedModelError(
            f"model= differs from the guide's model at the site '{changed[0]}'. Without the "
            f"likelihood, only the priors of {sorted(set(changeable))} may change. Train a new guide."
        )


@torch.no_grad()
def _new_mass(old: Program, new: Program) -> NewMass | None:
    if old.structure.no_prior_draws or new.structure.no_prior_draws:
        return None
    data = new.example
    own = old.adopt(data, new)
    count = (
        COMPARED_DRAWS if old.simulation.is_vectorised and new.simulation.is_vectorised else COMPARED_IF_SLOW
    )
    with seeded_with_generator(0, new.model.device) as rng:
        before = take(old.constrain(own, prior_draws(rng, old, own, count))[0], 0)
        after = take(new.constrain(data, prior_draws(rng, new, data, count))[0], 0)
    found = []
    for name, site in own.layout.latent.items():
        known, drawn = (values[name].reshape(count, -1).double() for values in (before, after))
        if name not in old.structure.dynamic_support:
            outside = ~site.support.check(after[name]).reshape(count, -1).all(1) & drawn.isfinite().all(1)
            found += [NewMass(name, float(outside.float().mean()), True)] if outside.any() else []
        lowest, highest = known.nan_to_num(math.inf).amin(0), known.nan_to_num(-math.inf).amax(0)
        share = float(((drawn < lowest) | (drawn > highest)).float().mean(0).max())
        found += [NewMass(name, share, False)] if share > MAX_BEYOND else []
    return max(found, key=lambda mass: (mass.is_impossible, mass.share), default=None)
