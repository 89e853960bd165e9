"""The ways in. Each stands on the public `Agent`, and what they share lies here beside them."""
