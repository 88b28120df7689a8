about: Do the current and neighbouring phones help an MLP to predict the next sample?
model: mlp
data: {corpus: timit}
runs:
  no-phones: {model.phones: none}
  current-phone: {model.phones: current}
  three-phones: {model.phones: context}
then: [test]
figures:
  - {draw: scores, measures: [mse]}
  - {draw: noise_sweep}
