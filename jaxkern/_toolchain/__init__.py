"""Finding and running NVRTC, ptxas and tileiras; their flags; the disk cache."""
