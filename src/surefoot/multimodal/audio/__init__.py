"""From the bytes of an audio file to the features that an encoder takes. It knows no model."""
