"""Assigning utterances to splits, and recognizing recordings and texts by their content."""
