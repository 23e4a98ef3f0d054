TINY = {}
