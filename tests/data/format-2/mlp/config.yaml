# Written by voxlens fit. `voxlens fit --config` replays it.
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 32
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 2
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  name: mlp
  phones: context
  first_units: 4
  second_units: 4
  two_branch: false
  stride: 1
  val_stride: 160
  optimiser: adam
  lr: 0.002
  warmup: 0
  decay:
  - 800
  - 4000
data:
  corpus: demo
  root: null
  speakers:
  - john
  - cori
  download: false
  batch_size: 4
  sample_rate: 16000
  f0_tracker: dio
  labels: null
  phone_folding: null
svcca:
  every: 2
  layers: null
  unit_axis: null
  hop: null
  variance: 0.99
  samples: 32768
  memory: 4.0
  measures: null
  name: null
probes:
  targets: null
  positions: 24576
  max_units: 1024
  ridge: null
  every: 0
  layers: null
  unit_axis: null
  hop: null
  name: null
checkpoints:
  every: 1000
  keep: 0
  patience: null
wandb:
  mode: disabled
  project: null
  audio: false
init_from: null
compile: false
