"""Training and answering for `ScoreGuide(model, compose=plate)`."""
