"""Tracing a log density once, and replaying it on batches.

One run of the model, on one data set at one point, is recorded (`recording`). Its Python loops are
vectorised (`loops`), its arithmetic is simplified (`algebra`), and it is differentiated. The result is
written out as a plain function of whole batches (`lowering`, `kernels`).
"""
