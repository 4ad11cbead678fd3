"""The user's model, and the isolation of its runs from the caller's Pyro state."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from pyro_amortize import internals
from pyro_amortize.program import stand_ins
from pyro_amortize.program.calls import Call, signature_of
from pyro_amortize.program.devices import placed
from pyro_amortize.randomness import generators_in


class Model:
    """The user's model, with the state that its runs must not share with the caller."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function = function
        self.signature = signature_of(function)
        self.device = device
        self._own_params: dict[str, tuple[Tensor, Constraint]] = {}  # those that the user's store lacked
        self._is_isolated = False
        self.memos: dict[str, dict[Any, Any]] = {}  # what each `Simulated` site found out about its shapes
        self.has_learned = False  # whether any run so far has made a learned likelihood

    def __getstate__(self) -> dict[str, Any]:
        """A worker has an empty param store, so it is sent the caller's parameters as they are now."""
        params = {
            name: (value.detach(), kind) for name, (value, kind) in (self._own_params | _stored()).items()
        }
        return vars(self) | {"_own_params": params, "_is_isolated": False}

    def generators(self, call: Call) -> list[Any]:
        """The random generators that the model holds or is passed."""
        return generators_in(self.function, call.values)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Hide runs from outer handlers, skip validation, and keep new parameters out of the param store."""
        with internals.exclusive(), ExitStack() as stack:
            stack.enter_context(internals.fresh_pyro())
            if not self._is_isolated:
                stack.enter_context(internals.patched(self, "_is_isolated", True))
                stack.enter_context(internals.patched(torch, "from_numpy", stand_ins.from_numpy))
                stack.enter_context(placed(self.device))
                stack.enter_context(self._with_own_params())
            yield

    @contextmanager
    def _with_own_params(self) -> Iterator[None]:
        theirs = _stored()
        merged = (self._own_params | theirs).items()
        state: Any = {"params": {n: p[0] for n, p in merged}, "constraints": {n: p[1] for n, p in merged}}
        with pyro.get_param_store().scope(state):
            yield
            self._own_params |= {name: param for name, param in _stored().items() if name not in theirs}


def _stored() -> dict[str, tuple[Tensor, Constraint]]:
    state = pyro.get_param_store().get_state()
    return {name: (value, state["constraints"][name]) for name, value in state["params"].items()}
