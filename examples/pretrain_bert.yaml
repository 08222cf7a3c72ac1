# A small BERT, for pretrain_bert.py. pretrain_bert.sh runs it.
split: 95,5
num-layers: 2
hidden-size: 128
seq-length: 64
micro-batch-size: 32
train-iters: 4000
