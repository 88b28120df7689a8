"""Erasure: remove a target from one layer, let the model run on, and see whether its own score suffers."""
