"""PTX: one parser, the analyses and rewrites on it, and decoding for the interpreter."""
