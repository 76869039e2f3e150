"""Options in, a checked plan out. Nothing here imports Paddle."""
