"""Many prompts at once: reading a file of them, keeping the engine fed, and writing the replies."""
