"""The engine's options. Importing them does not import torch."""
