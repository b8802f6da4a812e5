"""Structured output: builds a request's grammar, and from it a mask of the tokens allowed next."""
