# For whisper-tiny on real speech, about five minutes on two cores.
model:
  lr: 2.0e-4
  head_lr: 5.0e-3
  warmup: 20
  decay: [200, 400]
data:
  batch_size: 4
trainer:
  max_steps: 400
  val_check_interval: 40
  log_every_n_steps: 10
  gradient_clip_val: 1.0
svcca:
  every: 100
probes:
  every: 400
checkpoints:
  every: 400
