"""Neural posterior estimation (NPE), the default kind of guide: a network reads the data."""
