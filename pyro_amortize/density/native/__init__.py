"""The machine-code backend of a traced graph, through llvmlite. It needs no compiler on the machine.

Each lane of a vector register holds one point, so every operation of the graph becomes a plain loop over
its own elements. `translation` turns the graph into such loops, `fusion` merges them, and `generation` writes
them in LLVM's language. `drivers` holds the loops round a kernel: over points, and along a trajectory.
"""
