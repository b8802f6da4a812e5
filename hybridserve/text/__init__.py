"""From messages to tokens and back: tokenizer, chat templates, images, grammars and parsers. No jax."""
