"""The one parser from JSON values to conversations, for files, requests and the Python API."""
