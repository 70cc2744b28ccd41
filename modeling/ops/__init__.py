"""Every op in plain torch, which defines what its kernels compute; and the FlashAttention calls."""
