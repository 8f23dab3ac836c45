"""Speed and memory benchmarks. They run from a checkout: the wheel leaves them out."""
