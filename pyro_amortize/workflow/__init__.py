"""Policy: how a guide is trained, and how each data set is answered."""
