"""From a cubin, a fatbin or PTX to a compiled kernel."""
