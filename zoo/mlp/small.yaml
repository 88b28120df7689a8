# The blog post's network, with Adam on windows at every offset, for a few minutes on two cores.
model:
  stride: 1
  val_stride: 16
  optimiser: adam
  lr: 2.0e-3
  warmup: 200
  decay: [4000, 24000]
data:
  batch_size: 512
  sample_rate: 16000
trainer:
  max_steps: 24000
  val_check_interval: 2400
svcca:
  every: 4800
probes:
  every: 4800
checkpoints:
  every: 4800
