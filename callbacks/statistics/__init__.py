"""What every analysis shares: position sampling, covariance sums and folds."""
