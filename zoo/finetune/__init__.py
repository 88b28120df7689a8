"""Fine-tuning a pretrained speech model, as a model of the zoo."""
