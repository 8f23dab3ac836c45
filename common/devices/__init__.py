"""Finding, reaching and measuring CPUs, GPUs and TPUs."""
