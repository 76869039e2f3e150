"""DialogGeneration: writing the next turn, with UnifiedTransformer or Plato."""
