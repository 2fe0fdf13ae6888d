// Stands in for a header that device code does not need.
