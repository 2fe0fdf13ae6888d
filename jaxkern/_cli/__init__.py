"""The command line: `jaxkern` and `python -m jaxkern`."""
