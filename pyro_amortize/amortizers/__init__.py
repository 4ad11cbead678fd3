"""Trained networks that map data sets to approximate posteriors: one module for each kind."""
