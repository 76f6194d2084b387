name: causal_lm
