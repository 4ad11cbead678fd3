"""Files: their formats, whose they are, and the reading of every earlier format."""
