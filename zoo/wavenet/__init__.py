"""WaveNet, as probed in "Do WaveNets Dream of Acoustic Waves?"."""
