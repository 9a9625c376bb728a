"""Models of faults. Each module fits those of one stage of attention to experiments on a kernel."""
