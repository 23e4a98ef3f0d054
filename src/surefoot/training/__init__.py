"""Trains block drafters on replies that the engine writes."""
