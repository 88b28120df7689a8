about: What does the number of StarGAN-VC2's repeating blocks change?
like: init-similarity
runs:
  blocks-3: {model.blocks: 3}
  blocks-5: {model.blocks: 5}
  blocks-7: {model.blocks: 7}
  blocks-9: {model.blocks: 9}
  blocks-11: {model.blocks: 11}
  blocks-13: {model.blocks: 13}
  blocks-15: {model.blocks: 15}
then: [test]
figures:
  - draw: scores
    measures: [mcd, modulation_distance, variance_ratio, cosine, identified, character_error]
  - {draw: gradients}
