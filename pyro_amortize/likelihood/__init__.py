"""`LearnedLikelihood`: the density of one trial, learned from its simulator."""
