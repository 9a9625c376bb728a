"""attnd under llama.cpp. The tests share the models and the bindings to ggml."""
