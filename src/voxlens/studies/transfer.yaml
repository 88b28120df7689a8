about: How far does a trained StarGAN-VC2 move when it goes on with another corpus?
like: init-similarity
runs:
  base: {}
  transferred:
    init_from: base
    data.corpus: vcc
    data.speakers: [VCC2SF1, VCC2SF2, VCC2SM1, VCC2SM2]
presets:
  paper: {transferred.trainer.max_steps: 100000}
figures:
  - {draw: stages, runs: [transferred], title: "Figure 4: each layer against the weights that it was given"}
  - {draw: controls, title: Transfer beside training from scratch}
