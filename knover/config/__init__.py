"""Every option, once, and the ways to set it. Nothing here imports Paddle."""
