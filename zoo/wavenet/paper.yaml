# Table 1 of "Do WaveNets Dream of Acoustic Waves?". It gives no skip width, crop, batch or length.
model:
  blocks: 5
  layers_per_block: 10
  units: 64
  skip_units: 64
  crop: 16000
  lr: 1.0e-3
data:
  batch_size: 4
  sample_rate: 16000
trainer:
  max_steps: 100000
  val_check_interval: 2500
svcca:
  every: 2500
probes:
  every: 2500
checkpoints:
  every: 10000
