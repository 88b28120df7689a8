"""Errors, files, threads, the analysis contract, the descriptions of measures, and the Registry."""
