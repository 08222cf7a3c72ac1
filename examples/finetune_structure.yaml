# Secondary structure from ESM-2 8M with LoRA. The table has a sequence, and a state for each of its residues:
#   python finetune_classifier.py --config examples/finetune_structure.yaml --data-path TABLE --save RUN
pretrained: facebook/esm2_t6_8M_UR50D
task: token
lora-rank: 8
micro-batch-size: 4
epochs: 4
lr: 2e-3
keep-checkpoints: 1
