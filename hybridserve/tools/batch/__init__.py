"""Batch jobs: files of prompts in, a file of replies out."""
