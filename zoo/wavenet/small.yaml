# For under 20 minutes on two cores, in float32.
model:
  blocks: 2
  layers_per_block: 8
  units: 32
  skip_units: 64
  smooth_start: true
  crop: 1024
  lr: 5.0e-3
  beta2: 0.99
  warmup: 100
  decay: [6000, 18000]
data:
  batch_size: 4
  sample_rate: 16000
trainer:
  max_steps: 18000
  val_check_interval: 3000
svcca:
  every: 3600
probes:
  every: 3600
checkpoints:
  every: 3000
