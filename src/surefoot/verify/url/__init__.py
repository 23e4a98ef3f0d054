"""`surefoot verify --url`: whether the replies of any OpenAI-compatible server change. It needs no torch."""
