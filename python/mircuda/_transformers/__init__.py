"""What loads checkpoints into transformers models, and fits the layers into them."""
