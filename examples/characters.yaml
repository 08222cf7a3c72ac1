# AFT-local on the characters of a text, for pretrain_aft.py. characters.sh runs it.
tokenizer-type: Character
split: 9,1
num-layers: 4
hidden-size: 128
hidden-dropout: 0
seq-length: 64
micro-batch-size: 12
train-iters: 2000
lr: 3e-3
