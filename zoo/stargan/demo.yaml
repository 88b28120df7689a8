# The small recipe, for a quarter of its steps.
model:
  flat: true
  width: 48
  channels: 128
  blocks: 4
  residual: true
  skip: true
  instance_norm: false
  start: neutral
  discriminator_width: 16
  crop: 128
  lr: 2.0e-3
  discriminator_lr: 5.0e-4
  beta1: 0.9
  warmup: 20
  decay: [400, 1000]
  adversarial: 0.5
  adversarial_from: 300
  cycle: 0
  identity: 0
  matching: 10
  neighbours: 2
  modulation: 7
data:
  batch_size: 16
trainer:
  max_steps: 1000
  val_check_interval: 200
svcca:
  every: 250
probes:
  every: 250
checkpoints:
  every: 500
