# The blog post's experiment: frames that don't overlap, and plain SGD until ten epochs bring no gain.
model:
  phones: context
  first_units: 500
  second_units: 100
  stride: 160
  val_stride: 160
  optimiser: sgd
  lr: 0.01
data:
  batch_size: 512
  sample_rate: 16000
trainer:
  max_epochs: 200
  val_check_interval: 1.0
checkpoints:
  patience: 10
