"""The guide for hierarchies: a network reads a nested Laplace fit."""
