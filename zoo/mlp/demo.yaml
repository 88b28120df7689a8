# The blog post's network, with Adam on windows at every offset, for under a minute.
model:
  stride: 1
  val_stride: 16
  optimiser: adam
  lr: 2.0e-3
  warmup: 100
  decay: [800, 4000]
data:
  batch_size: 512
  sample_rate: 16000
trainer:
  max_steps: 4000
  val_check_interval: 400
svcca:
  every: 1000
probes:
  every: 1000
checkpoints:
  every: 1000
