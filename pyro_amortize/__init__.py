"""Amortized inference for unmodified Pyro models."""
