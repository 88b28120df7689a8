"""Corpora, features and batches, and the records that models and callbacks share."""
