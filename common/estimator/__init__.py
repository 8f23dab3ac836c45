"""The Executor, which trains, evaluates and predicts on whatever engine it is given."""
