"""The operations that a step spends its time in. They know nothing of ranks or of settings."""
