"""`megalite check`: what a new machine or cluster must get right before it is trusted with a run."""
