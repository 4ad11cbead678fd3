"""Monte Carlo methods and Laplace fits, which know only tensors and the protocols of `interfaces`.

Everything is batched over `B` data sets, in unconstrained coordinates of dimension `d`.
"""
