"""`exaone-ernie serve`: OpenAI's completions, on `generate()`."""
