"""A likelihood learned for one group, and summed over any number of groups."""
