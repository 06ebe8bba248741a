"""The two passes of a step, which measure the gradients and update the variables.

Each path implements both: the C++ core on a CPU or on CUDA, Pallas, and keras.ops.
"""
