"""Guides that learn from a few groups at a time, and pool any number of them."""
