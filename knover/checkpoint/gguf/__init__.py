"""Writing a model for llama.cpp and Ollama. The gguf library is an extra, so only export_gguf imports these."""
