"""Guides for large models, which start chains where weights could not correct a network."""
