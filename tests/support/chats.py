def encode_chat(tokenizer, messages, *arguments, **keywords):
    return tokenizer.encode_prompt(tokenizer.read_chat(messages, *arguments, **keywords))
