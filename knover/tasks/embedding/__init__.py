"""SentenceEmbedding: turning texts into vectors, and learning to find the passage that a question needs."""
