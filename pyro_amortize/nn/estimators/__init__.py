"""Conditional distributions q(z | context) over roughly whitened vectors."""

from pyro_amortize.nn.estimators.base import Estimator, EstimatorOptions, OptimiserSettings, Regime
from pyro_amortize.nn.estimators.consistency import ConsistencyOptions
from pyro_amortize.nn.estimators.flow import FlowOptions
from pyro_amortize.nn.estimators.flow_matching import FlowMatchingOptions
from pyro_amortize.nn.estimators.score import ScoreOptions

__all__ = [
    "ConsistencyOptions",
    "Estimator",
    "EstimatorOptions",
    "FlowMatchingOptions",
    "FlowOptions",
    "OptimiserSettings",
    "Regime",
    "ScoreOptions",
]
