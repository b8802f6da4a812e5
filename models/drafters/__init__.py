"""The ways of guessing a request's next tokens, behind the one interface of `base`."""
