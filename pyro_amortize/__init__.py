"""Amortized inference for unmodified Pyro models: a right posterior, or a loud warning."""

from importlib.metadata import version as _version

from pyro_amortize import diagnostics, summaries
from pyro_amortize.arguments import Arguments
from pyro_amortize.classifier.classifier import ModelClassifier
from pyro_amortize.diagnostics import compare
from pyro_amortize.errors import DataError, PosteriorWarning, UnsupportedModelError
from pyro_amortize.guides.ensemble.guide import EnsembleGuide
from pyro_amortize.guides.families import ConsistencyGuide, FlowGuide, FlowMatchingGuide, ScoreGuide
from pyro_amortize.likelihood.learned import LearnedLikelihood
from pyro_amortize.loading import load
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.program.stored_model import from_simulations
from pyro_amortize.results.mcmc import from_mcmc
from pyro_amortize.results.prior import prior_predictive
from pyro_amortize.run.amortized import Amortized
from pyro_amortize.run.inputs import split
from pyro_amortize.simulation.simulator import Simulator

__version__ = _version("pyro_amortize")

__all__ = [
    "Amortized",
    "Arguments",
    "ConsistencyGuide",
    "DataError",
    "EnsembleGuide",
    "FlowGuide",
    "FlowMatchingGuide",
    "LearnedLikelihood",
    "ModelClassifier",
    "PosteriorWarning",
    "ScoreGuide",
    "Simulated",
    "Simulator",
    "UnsupportedModelError",
    "compare",
    "diagnostics",
    "from_mcmc",
    "from_simulations",
    "load",
    "prior_predictive",
    "split",
    "summaries",
]
