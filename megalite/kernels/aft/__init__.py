"""The Attention Free Transformer's causal mixing (Zhai et al. 2021).

Channel by channel, `y_t = sigmoid(q_t) * sum_s exp(k_s + w_ts) v_s / sum_s exp(k_s + w_ts)` over `s <= t`. A chunk
of targets reads its own keys and those within the window through a matrix of `exp(w)`, and all earlier ones through
one running summary. The exponentials are taken against the largest key up to the chunk's first token, which leaks
nothing from the future. Where a later key is over `SPAN` above that, the targets from there on are done again against
it, so any keys are safe.
"""
