"""Phone and word labels, transcripts and spreadsheets."""
