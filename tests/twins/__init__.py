"""Random CUDA kernels, each with a twin in plain JAX that says what its derivatives must be.

`writer` writes both texts, `threads` and `reals` run the twin's, and `program` compares.
`python scripts/fuzz.py --derivatives 0 500` is the long run.
"""
