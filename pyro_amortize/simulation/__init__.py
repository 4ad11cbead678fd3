"""Draws from the model's joint distribution."""
