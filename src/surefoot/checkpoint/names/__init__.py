"""The names under which a family's files hold its tensors."""
