"""Small tools that every layer uses. Nothing here knows about dialogues or imports Paddle."""
