"""Anthropic's `/v1/messages`: `fields` come in, `conversation` makes them a chat, and `content` goes out."""
