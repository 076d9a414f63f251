"""OpenAI's API over HTTP. It translates requests and replies, and decodes nothing itself."""
