# An MSA Transformer that learns in a minute on a laptop:
#   python pretrain_msa.py --config examples/small_msa.yaml --data-path ALIGNMENTS --save RUN
split: 85,15
num-layers: 2
hidden-size: 64
max-tokens: 2048
max-length: 64
msa-shuffle: true
train-iters: 1000
log-interval: 50
