"""The CUDA device: compressed bytes cross PCIe, kernels decode them, one kernel assembles."""
