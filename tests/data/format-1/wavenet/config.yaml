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
  name: wavenet
  blocks: 1
  layers_per_block: 2
  units: 4
  skip_units: 4
  condition: none
  smooth_start: true
  crop: 256
  lr: 0.01
  beta2: 0.99
  warmup: 0
  decay:
  - 400
  - 1000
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
init_from: null
svcca:
  every: 2
  layers: null
  unit_axis: null
  hop: null
  variance: 0.99
  samples: 32768
  memory: 2.0
probes:
  targets: null
  positions: 8192
  max_units: 1024
  ridge: null
  every: 0
  layers: null
  unit_axis: null
  hop: null
checkpoints:
  every: 500
  keep: 0
  patience: null
wandb:
  mode: auto
  project: null
  audio: false
