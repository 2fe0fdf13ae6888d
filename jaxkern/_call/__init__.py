"""One batched custom call, which launches, FFTs and elementwise functions all are."""
