"""Finding, decoding and resampling audio files."""
