"""Speed on one core, beside NumPyro, stanli and nutpie. Each measure is a script:

    python -m examples.benchmarks.speed.gradients   # one gradient, and the wait for the first
    python -m examples.benchmarks.speed.small       # effective draws a second on seven small models
    python -m examples.benchmarks.speed.large       # the same on ten large ones, and the draws' accuracy
    python -m examples.benchmarks.speed.scale       # time and memory on ten times the data

They need the `benchmarks` extra, and PYRO_AMORTIZE_DATA. Every measurement has a new process, and counts CPU
seconds from after the imports. Results are kept, so a stopped script goes on where it was. The peers' are
kept apart, so `--again` measures only this package again.
"""
