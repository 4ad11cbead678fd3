"""The parts that guides are built from: tables of data, the encoder, whitening and conditional densities."""
