"""The modules that the layers are made of: attention, RoPE, the MLP, norms, packed weights."""
