"""Guides and simulations on disk: one writer and one reader, and the frozen upgrade of version 1."""
