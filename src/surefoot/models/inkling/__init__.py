"""The text model of Inkling."""
