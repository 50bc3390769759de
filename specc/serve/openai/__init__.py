"""OpenAI's API, with one file for each route or pair of routes."""
