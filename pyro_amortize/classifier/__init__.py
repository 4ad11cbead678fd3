"""`ModelClassifier`: the probabilities of several models, learned from their simulations."""
