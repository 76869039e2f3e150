"""Files to dialogues to records to batches. Nothing here imports Paddle."""
