"""The analyses of the WaveNet probing paper. Each extends the rows and splits of a `ProbeAnalysis`."""
