"""The engine core: start-up and the step loop."""
