"""Studies: experiments defined in YAML files as a set of runs and the figures to draw from them."""
