"""llama.cpp's format, in which one file holds the config, the tokenizer and the weights."""
