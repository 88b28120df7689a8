"""Phones and words as tokens: pooling them, ABX discrimination, and held-out CCA."""
