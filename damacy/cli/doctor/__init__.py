"""The probes of `damacy doctor`. Each is a function from a Case to some Checks.

runner     runs them in a subprocess, each with a time limit
machine    limits, RDMA devices, the cache of kernels
gpu        the driver, CuPy, nvCOMP, GPUDirect Storage
framework  whether torch can use the GPU
transfer   NIXL and its plugins, etcd
store      credentials, and a read of the URI
"""
