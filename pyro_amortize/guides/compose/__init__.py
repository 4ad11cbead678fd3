"""`ScoreGuide(model, compose=plate)`: one group's likelihood is learned, and summed over any number."""
