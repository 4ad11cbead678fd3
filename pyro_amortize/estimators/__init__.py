"""Conditional distributions q(z | context) over roughly whitened vectors."""

from .base import Estimator, EstimatorOptions, Recipe
from .flow import FlowOptions

__all__ = ["Estimator", "EstimatorOptions", "FlowOptions", "Recipe"]
