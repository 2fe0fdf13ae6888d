"""From C++ source to a compiled kernel."""
