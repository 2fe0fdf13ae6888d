"""CuPy's raw kernels. jaxkern compiles their source itself, so CuPy takes no part in a launch."""
