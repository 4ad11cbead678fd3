"""The parts that amortizers are built from: tables, the encoder, whitening and conditional densities."""
