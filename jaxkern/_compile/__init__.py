"""From source or binary to a kernel image. Nothing here imports JAX."""
