# Settings for --config. Those in comments are left to follow from the others.
preset: tiny
modern: true
# split: '969,30,1'
train-data-path: [tests/released/0.2.0/complex]
data-impl: mmap
mmap-warmup: false
mask-prob: 0.15
mock-data: false
max-tokens: 2048
max-aligns: 4
max-length: 12
max-row-embeddings: 4
msa-shuffle: false
score-query-only: false
relative-position-bias: true
fake-input: false
attention-save: false
# eval-max-length: 12
architecture: transformer
query-bias: true
num-layers: 1
hidden-size: 8
num-attention-heads: 4
# ffn-hidden-size: 16
max-position-embeddings: 12
hidden-dropout: 0.1
attention-dropout: 0.0
layernorm-epsilon: 1.0e-05
# init-method-std: 0.2041241452319315
normalization: RMSNorm
swiglu: true
qk-layernorm: false
disable-bias-linear: false
untie-embeddings-and-output-weights: false
position-embedding-type: rope
micro-batch-size: 1
global-batch-size: 2
train-iters: 4
seed: 1234
exit-interval: 2
optimizer: muon
lr: 0.02
min-lr: 0.0
# lr-warmup-iters: 0
lr-warmup-fraction: 0.05
# lr-decay-iters: 4
lr-decay-style: linear
# lr-wsd-decay-iters: 0
lr-wsd-decay-style: linear
lr-hold-iters: 0
lr-plateau-patience: 2
lr-plateau-factor: 0.5
scale-lr-by-world-size: false
weight-decay: 0.01
clip-grad: 1.0
adam-beta1: 0.8
adam-beta2: 0.95
adam-eps: 1.0e-08
muon-momentum: 0.9
max-skipped-steps: 5
save: tests/released/0.2.0/scratch/modern run
finetune: false
skip-train: false
save-interval: 1000
eval-interval: 1000
eval-iters: 0
log-interval: 1
tensor-model-parallel-size: 2
pipeline-model-parallel-size: 1
context-parallel-size: 1
sequence-parallel: false
use-distributed-optimizer: false
device: cpu
# distributed-backend: gloo
distributed-timeout-minutes: 10.0
bf16: false
fp16: false
fp32: true
initial-loss-scale: 65536.0
loss-scale-window: 1000
# compile: false
recompute-activations: false
use-apex: false
profile: false
# num-workers: 0
skip-bad: false
min-coverage: 0.0
max-identity: 1.0
