"""A stand-in for a GPU, so that machines without one still run the CUDA device's code.

The kernels are the real ones, built for the host. It does not replace the tests on a real GPU.
"""
