"""Learning from preferences: DPO from pairs of replies, KTO from thumbs up and down, and reward models."""
