"""From gradients to new weights: buffers and their reduction, the update rule, loss scaling and the learning rate."""
