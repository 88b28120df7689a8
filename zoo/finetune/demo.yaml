# Whisper's smallest encoder on the built-in corpus, for a few minutes on two cores.
model:
  lr: 2.0e-4
  head_lr: 5.0e-3
  warmup: 15
  decay: [75, 150]
data:
  batch_size: 4
trainer:
  max_steps: 150
  val_check_interval: 15
  log_every_n_steps: 5
  gradient_clip_val: 1.0
svcca:
  every: 50
probes:
  every: 150
checkpoints:
  every: 150
