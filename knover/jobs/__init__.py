"""Each job from its options to its files: plan and check without Paddle, then run."""
