"""Triton kernels, and layer forms that suit tensor cores. Importing a kernel module loads Triton."""
