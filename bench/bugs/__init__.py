"""Model-written re-creations, in NumPy, of public reports of faults in attention kernels."""
