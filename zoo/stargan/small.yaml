# For a laptop. docs/stargan.md gives the reason for each departure from the paper.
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
  decay: [1300, 4000]
  adversarial: 0.5
  adversarial_from: 500
  cycle: 0
  identity: 0
  matching: 10
  neighbours: 2
  modulation: 7
data:
  batch_size: 16
trainer:
  max_steps: 4000
  val_check_interval: 400
svcca:
  every: 800
probes:
  every: 800
checkpoints:
  every: 1000
