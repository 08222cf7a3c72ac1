# A chat model, for pretrain_aft.py. dialogue.sh runs it.
preset: dialogue
split: 95,5
epochs: 8
sample-interval: 100
