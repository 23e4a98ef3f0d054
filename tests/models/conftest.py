from support.files import edit, folder, refused  # noqa: F401
