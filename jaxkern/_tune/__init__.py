"""`jk.tune`: finds the fastest configuration of a function, and remembers it."""
