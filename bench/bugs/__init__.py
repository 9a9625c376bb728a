"""Real bugs of attention kernels, re-created in NumPy from their reports, to try diagnosis on."""
