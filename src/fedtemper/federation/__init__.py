"""The round loop, the client update, and what passes between them."""
