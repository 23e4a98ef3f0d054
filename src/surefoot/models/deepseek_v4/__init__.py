"""DeepSeek-V4, and the DSpark drafter that some of its releases hold."""
