"""What a person reads afterwards: the logs, the verdicts on the speed and on the model, and the pages."""
