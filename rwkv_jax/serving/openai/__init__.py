"""The HTTP API in the style of OpenAI's."""
