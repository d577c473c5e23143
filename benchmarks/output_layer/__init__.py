"""The fused output layer, beside QuACK, Liger and a product followed by jbs's functions of logits."""
