"""A perceptron that predicts the next sample from a frame and its phones."""
