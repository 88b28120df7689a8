about: Does freezing some of StarGAN-VC2's repeating blocks change what it learns?
like: init-similarity
runs:
  base: {}
  frozen-R2-R3: {model.frozen: [R2, R3]}
  frozen-R4-R5: {model.frozen: [R4, R5]}
  frozen-R6-R8: {model.frozen: [R6, R7, R8]}
then: [test]
figures:
  - {draw: against, reference: base, title: "Figure 5: each network against the one with nothing frozen"}
  - {draw: scores, measures: [mcd, variance_ratio, cosine]}
