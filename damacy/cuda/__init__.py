"""The CUDA device: compressed bytes cross PCIe, nvCOMP decodes them, one kernel assembles."""
