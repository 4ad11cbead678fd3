"""Checks and corrects a guide's draws, knowing only tensors and a log density.

Everything is batched over data sets, in unconstrained coordinates.
"""

from .gaussian import GaussianFit, fit_gaussian
from .ladder import explore, refine
from .pareto import psis
from .problem import Checked, Proposal, Target
from .raw import check_raw

__all__ = [
    "Checked",
    "GaussianFit",
    "Proposal",
    "Target",
    "check_raw",
    "explore",
    "fit_gaussian",
    "psis",
    "refine",
]
