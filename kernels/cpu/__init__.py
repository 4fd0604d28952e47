"""The native CPU back end: kernels.cpp, and the Python that calls it."""
