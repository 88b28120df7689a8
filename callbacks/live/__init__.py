"""The callbacks' machinery: when they measure, at which weights, and where their results go."""
