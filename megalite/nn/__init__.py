"""`Stage`, and the blocks that models share."""
