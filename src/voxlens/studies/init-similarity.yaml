about: How close does each StarGAN-VC2 layer stay to its initial weights?
model: stargan
data: {corpus: vctk, speakers: [p229, p236, p232, p243]}
presets:
  # The paper's 2-1-2D network and losses, made narrow. From the paper's start, that collapses.
  small: &plain
    model.flat: false
    model.residual: false
    model.skip: false
    model.instance_norm: true
    model.start: orthogonal
    model.blocks: 9
    model.width: 8
    model.discriminator_width: 8
    model.lr: 1.0e-3
    model.beta1: 0.5
    model.adversarial: 1
    model.adversarial_from: 0
    model.cycle: 10
    model.identity: 5
    model.matching: 0
    model.modulation: 0
    data.batch_size: 8
  demo: *plain
runs:
  base: {}
  no-glu: {model.first_glu: false}
figures:
  - {draw: groups, runs: [base], title: "Figure 2: the down-sampling, repeating and up-sampling layers"}
  - {draw: stages, runs: [base], title: "Figure 3: each layer at stages of training"}
  - {draw: controls, runs: [base], title: The controls}
  - {draw: controls, title: With and without D1's GLU}
