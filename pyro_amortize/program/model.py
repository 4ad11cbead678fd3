"""The user's model, and the isolation of its runs from the caller's Pyro state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions.constraints import Constraint
from torch.utils.weak import WeakTensorKeyDictionary

from pyro_amortize import internals
from pyro_amortize.devices import placed
from pyro_amortize.program.arithmetic import Arithmetic, AsWritten
from pyro_amortize.program.calls import Call, signature_of
from pyro_amortize.program.guards import Guards, assuming
from pyro_amortize.randomness import generators_in

Params = dict[str, tuple[Tensor, Constraint]]  # unconstrained values, as Pyro's store holds them
_INITIALISED = WeakTensorKeyDictionary()


class Model:
    """The user's model, and how it has to be run.

    Attributes:
        arithmetic: Makes the precision of one run.
        validates: Whether its distributions check their parameters and values.
        guards: Its conditions that a batch need not branch on.
        writes_arguments: Whether it changes its arguments in place, so that each run needs copies.
        writes_sites: Whether it changes a site's tensors after the sample statement.
        takes_minibatch: Whether an argument holds a plate's subsample.
        memos: What each `Simulated` site found out about its shapes.
        has_learned: Whether any run so far has made a learned likelihood.
        learns_params: Whether its runs keep the gradients of its `pyro.param`s.
        params: Its `pyro.param`s as they last were in the store. They stand in for a store that lacks them,
            as a worker's does, or as one does that was cleared before the results of a run are read.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function = function
        self.signature = signature_of(function)
        self.device = device
        self.arithmetic: Callable[[], Arithmetic] = AsWritten
        self.guards: Guards = {}
        self.writes_arguments = True  # until it has been scouted
        self.validates = self.writes_sites = self.takes_minibatch = False
        self.memos: dict[str, dict[Any, Any]] = {}
        self.has_learned = self.learns_params = False
        self.params: Params = {}
        self._is_isolated = False

    def __getstate__(self) -> dict[str, Any]:
        """A worker has an empty param store, so it is sent the caller's parameters as they are now."""
        params = {name: (value.detach(), kind) for name, (value, kind) in (self.params | _stored()).items()}
        return vars(self) | {"params": params, "_is_isolated": False}

    def __copy__(self) -> "Model":
        other = object.__new__(Model)
        vars(other).update(vars(self), _is_isolated=False)
        return other

    @property
    def lacks_params(self) -> bool:
        """Whether the store has lost any of its parameters, which its next call would make afresh."""
        return any(name not in pyro.get_param_store() for name in self.params)

    def generators(self, call: Call) -> list[Any]:
        """The random generators that the model holds or is passed."""
        return generators_in(self.function, call.values)

    def note_param(self, name: str) -> None:
        """Called whenever a run reads a parameter."""
        if name in (stored := _stored() if name not in self.params else {}):
            self.params[name] = stored[name]

    @contextmanager
    def isolated(self, initialises: bool = False) -> Iterator[None]:
        """Hide runs from outer handlers.

        Parameters are read from Pyro's store. New ones stay there only if the block `initialises` them,
        since most runs are experiments on made-up arguments.
        """
        with internals.exclusive(), ExitStack() as stack:
            stack.enter_context(internals.fresh_pyro())
            stack.enter_context(internals.validation(self.validates))
            stack.enter_context(assuming(self.guards))
            if not self._is_isolated:
                stack.enter_context(internals.patched(self, "_is_isolated", True))
                stack.enter_context(placed(self.device))
                if initialises:
                    stack.enter_context(self._initialising())
                else:
                    stack.enter_context(self._in_scope())
            yield

    @contextmanager
    def _initialising(self) -> Iterator[None]:
        self.params.clear()
        before = _stored()
        yield
        _INITIALISED.update({value: True for name, (value, _) in _stored().items() if name not in before})

    def _in_scope(self) -> AbstractContextManager[Any]:
        merged = self.params | _stored()
        self.params.update({name: merged[name] for name in self.params})
        state: Any = {"params": {}, "constraints": {}}
        for name, (value, constraint) in merged.items():
            state["params"][name], state["constraints"][name] = value, constraint
        return pyro.get_param_store().scope(state)


def was_initialised_here(param: Tensor) -> bool:
    """Whether a run of this package's put this unconstrained value in Pyro's store."""
    return param in _INITIALISED


def _stored() -> Params:
    state = pyro.get_param_store().get_state()
    return {name: (value, state["constraints"][name]) for name, value in state["params"].items()}
