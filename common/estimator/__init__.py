"""The Estimator: it trains, evaluates and predicts on whatever engine it is given."""
