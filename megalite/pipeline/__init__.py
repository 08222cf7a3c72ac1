"""Pipeline parallelism: the order of a stage's passes, and the transfers between stages."""
