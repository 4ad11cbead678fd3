"""Several guides as one."""

from collections.abc import Sequence
from typing import Any

from pyro_amortize.arguments import Arguments
from pyro_amortize.guides.amortizer import Trained
from pyro_amortize.guides.ensemble.fit import EnsembleMethod
from pyro_amortize.guides.ensemble.network import as_own, joined, separated
from pyro_amortize.guides.guide import Guide, learner_of
from pyro_amortize.guides.learner import Learner
from pyro_amortize.guides.methods import PosteriorMethod
from pyro_amortize.guides.options import FitOptions
from pyro_amortize.program.program import Program


class EnsembleGuide(Guide):
    """The equal mixture of several guides for one model, whose disagreement is one more check.

    `fit` trains every member, and spends `num_simulations` once for them all. Where no density corrects the
    draws, a data set fails if two members' posteriors lie over half an sd apart.

    Args:
        guides: Two or more, of any families. If all are trained already, then so is the ensemble.
    """

    def __init__(self, guides: Sequence[Guide]) -> None:
        if not isinstance(guides, Sequence) or not all(isinstance(guide, Guide) for guide in guides):
            raise TypeError(f"An ensemble takes a list of guides, not {guides!r}.")
        super().__init__(_Ensemble([learner_of(guide) for guide in guides]))


class _Ensemble(Learner):
    """Hands each member what it has learned."""

    def __init__(self, members: list[Learner]) -> None:
        parts = [*members, *(member.own for member in members if member.own is not None)]
        if len(members) < 2 or len(set(parts)) < len(parts):
            raise ValueError(
                "An ensemble needs two or more separate guides, which share no summary module. Write "
                "[pa.FlowGuide(model) for _ in range(3)]."
            )
        methods = [member.method for member in members if isinstance(member.method, PosteriorMethod)]
        if len(methods) < len(members):
            raise ValueError("A member of an ensemble can neither use compose= nor be an ensemble itself.")
        first, subject = members[0], members[0].subject
        trained = [member.trained for member in members if member.trained]
        forms = [(t.structure.latent, t.structure.local, t.structure.observed) for t in trained]
        if any(
            m.subject.model != subject.model or m.subject.device != subject.device for m in members
        ) or any(form != forms[0] for form in forms):
            raise ValueError(
                "The members of an ensemble must be guides for one model, on one device. To choose between "
                "models, use pa.ModelClassifier."
            )
        own = as_own([member.own for member in members])
        super().__init__(subject.model, EnsembleMethod(methods), subject.observed, subject.device, own)
        self._members = members
        if len(trained) == len(members):
            self.trained = joined(trained)
            self.program, self.example, self.options = first.program, first.example, first.options

    def adopt(self, program: Program, trained: Trained[Any], example: Arguments, options: FitOptions) -> None:
        super().adopt(program, trained, example, options)
        for member, part in zip(self._members, separated(trained), strict=False):
            member.adopt(program, part, example, options)
