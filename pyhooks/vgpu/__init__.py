"""Share AMD GPUs between workloads."""
