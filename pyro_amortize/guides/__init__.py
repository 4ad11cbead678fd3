"""The Pyro guides, which join the model, its simulations and the networks."""
