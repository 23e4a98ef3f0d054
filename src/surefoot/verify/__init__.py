"""`surefoot verify`: of a model in this process, or of a server at a URL."""
