# The paper's MSA Transformer, for pretrain_msa.py. one_node.sh runs it, and many_nodes.sh with --preset 1b.
preset: paper
msa-shuffle: true
global-batch-size: 512
train-iters: 100000
use-distributed-optimizer: true
keep-checkpoints: 3
