"""Conditional distributions q(z | context) over roughly whitened vectors."""

from .base import Estimator, EstimatorOptions, OptimiserSettings, Regime
from .consistency import ConsistencyOptions
from .flow import FlowOptions
from .flow_matching import FlowMatchingOptions
from .score import ScoreOptions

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
