"""Structured output: from what a request demands of its reply to a mask of the tokens allowed next."""
