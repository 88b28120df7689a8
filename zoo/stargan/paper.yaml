# The paper's text. The network and the losses are the model's defaults.
data:
  batch_size: 16
  sample_rate: 22050
  f0_tracker: harvest
trainer:
  max_steps: 200000
  val_check_interval: 2000
checkpoints:
  every: 10000
svcca:
  every: 2000
probes:
  every: 5000
