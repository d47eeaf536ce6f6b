"""Model families, and the policy that wraps a transformers model."""
