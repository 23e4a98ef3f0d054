"""The block drafters: DFlash, DFlash2 and DSpark."""
