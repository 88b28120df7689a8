# Shows the whole pipeline in a minute or two.
model:
  blocks: 1
  layers_per_block: 8
  units: 32
  skip_units: 64
  smooth_start: true
  crop: 1024
  lr: 1.0e-2
  beta2: 0.99
  warmup: 30
  decay: [400, 1000]
data:
  batch_size: 4
  sample_rate: 16000
trainer:
  max_steps: 1000
  val_check_interval: 200
svcca:
  every: 250
probes:
  every: 250
checkpoints:
  every: 500
