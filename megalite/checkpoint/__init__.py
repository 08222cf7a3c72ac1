"""Checkpoints in global coordinates: any layout can write one, and any layout can read it (docs/api.md)."""
