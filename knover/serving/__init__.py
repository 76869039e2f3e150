"""The HTTP server: Knover's route, OpenAI's, and a chat page."""
