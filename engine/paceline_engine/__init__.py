"""Model loading, KV pages, kernels and sampling. Internal to Paceline."""
