"""A model on data as a `LogDensity`."""
