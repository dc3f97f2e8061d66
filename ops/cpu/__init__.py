"""Kernels for CPUs, in Numba. simd.py defines the vector type and the intrinsics that they use."""
