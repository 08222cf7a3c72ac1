# GB1's fitness from ESM-2 8M, on FLIP's published split:
#   python finetune_classifier.py --config examples/finetune_gb1.yaml --data-path three_vs_rest.csv --save RUN
pretrained: facebook/esm2_t6_8M_UR50D
task: regression
micro-batch-size: 16
epochs: 6
lr: 2e-4
keep-checkpoints: 1
