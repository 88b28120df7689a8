about: What can be read from each layer of a WaveNet that was trained on one speaker?
model: wavenet
data: {corpus: arctic, speakers: [slt, clb, bdl, jmk]}
each_speaker: true
runs:
  wavenet: {}
then: [test, probe]
# The paper's figures 2 to 7 are those of `voxlens probe`, in the report's Probes section.
figures:
  - {draw: scores, measures: [nll]}
