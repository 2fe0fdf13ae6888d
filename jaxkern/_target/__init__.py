"""Where a launch runs: the options, the device, its driver and its limits."""
