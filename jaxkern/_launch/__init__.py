"""From a call with JAX arrays to one XLA custom call."""
