"""The operations that a step spends its time in, each beside its plain PyTorch reference. They read no settings."""
