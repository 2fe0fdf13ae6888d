"""`jk.op`: functions of launches as JAX operations, with their derivatives."""
