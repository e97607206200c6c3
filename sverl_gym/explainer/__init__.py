"""The library's front: it reads a question, picks exact or sampled mode, and returns a result."""
