"""`Amortized`, and the driver that takes its data sets to checked draws."""
