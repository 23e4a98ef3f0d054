"""From the bytes of an image to the pixels that an encoder takes, and the tokens that stand for them."""
