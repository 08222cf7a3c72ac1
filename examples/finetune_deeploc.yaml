# ESM-2 on DeepLoc, for finetune_classifier.py. finetune_deeploc.sh runs it.
pretrained: facebook/esm2_t6_8M_UR50D
label-column: location
seq-length: 512
keep-ends: true  # sorting signals lie at a protein's two ends
frozen-layers: 4
optimizer: lamb
lr: 3e-3
global-batch-size: 16
micro-batch-size: 8
epochs: 4
select-by: accuracy
keep-checkpoints: 1
