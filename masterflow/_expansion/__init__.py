"""The expansion in powers of the gain, which several propagators and tools share."""
