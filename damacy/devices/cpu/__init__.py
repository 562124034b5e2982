"""The CPU device: decodes and assembles on threads, into host memory."""
