"""Inference and evaluation for any model that implements `voxlens.zoo.contract.Converts`."""
