"""What a person reads afterwards: logs, the verdict and the report."""
